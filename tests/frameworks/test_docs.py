"""The code on the pages about frameworks runs."""

import re

import fastrnn
import fastrnn.rl_games
import fastrnn.rsl_rl
import fastrnn.skrl
from benchmarks.frameworks import with_rl_games, with_rsl_rl
from tests.frameworks.checks import SMALL
from tests.processes import ROOT
from tests.test_docs import blocks


def test_each_frameworks_lines_train_on_our_layers(tmp_path, monkeypatch, calls):
    monkeypatch.chdir(tmp_path)
    names = {
        "env": with_rsl_rl.Environment(SMALL, "cpu"),
        "train_cfg": with_rsl_rl.configuration(SMALL, "PPO"),
        "config": {"params": with_rl_games.configuration(SMALL, "cpu", "runs")},
    }
    found = blocks("docs/frameworks.md", "python")
    assert len(found) == 3
    for block in found:
        calls.clear()
        exec(block, names)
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
