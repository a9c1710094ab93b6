"""The code in the adapters' docstrings and on their pages runs."""

import re

import pytest

import fastrnn
import fastrnn.rl_games
import fastrnn.rsl_rl
import fastrnn.sb3
import fastrnn.skrl
from benchmarks.frameworks import with_rl_games, with_rsl_rl
from fastrnn.rsl_rl import _versions
from tests.frameworks.checks import SMALL
from tests.processes import ROOT
from tests.test_docs import blocks, public_names, run_docstring


@pytest.fixture
def given(tmp_path, folder):
    """What the examples say that the reader already has."""
    return {
        "env": with_rsl_rl.Environment(SMALL, "cpu"),
        "train_cfg": with_rsl_rl.configuration(SMALL, "PPO"),
        "distillation_cfg": with_rsl_rl.configuration(SMALL, "Distillation"),
        "config": {"params": with_rl_games.configuration(SMALL, "cpu", str(tmp_path))},
    }


@pytest.mark.parametrize("value", public_names(fastrnn.rsl_rl, fastrnn.rl_games, fastrnn.sb3))
def test_a_public_name_has_an_example_that_runs(value, given):
    if "From rsl_rl 3.3 on" in value.__doc__ and not _versions.RESOLVES_MODULES:
        pytest.skip("the example is for a later rsl_rl")
    run_docstring(value, **given)


def test_each_frameworks_lines_train_on_our_layers(given, calls):
    found = blocks("docs/frameworks.md", "python")
    assert len(found) == 3
    for block in found:
        calls.clear()
        exec(block, given)
        assert calls, block


def test_the_isaac_lab_pages_lines_name_our_classes():
    page = (ROOT / "docs/isaac-lab.md").read_text()
    found = set()
    for line in re.findall(r"from fastrnn\.\w+ import [\w, ]+", page):
        exec(line, names := {})
        found |= {value for value in names.values() if isinstance(value, type)}
    found |= {getattr(fastrnn.rsl_rl, name) for name in re.findall(r"\.rsl_rl:(\w+)", page)}
    of_rsl_rl = [getattr(fastrnn.rsl_rl, name) for name in fastrnn.rsl_rl.__all__]
    assert found == {fastrnn.rl_games.Runner, fastrnn.skrl.Runner, *of_rsl_rl}
