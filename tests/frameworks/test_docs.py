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
        "train_cfg": with_rsl_rl.configuration(SMALL, "PPO", ours=False),
        "config": {"params": with_rl_games.configuration(SMALL, "cpu", "runs")},
    }
    found = blocks("docs/frameworks.md", "python")
    assert len(found) == 3
    for block in found:
        calls.clear()
        exec(block, names)
        assert calls, block


def test_the_isaac_lab_pages_lines_name_our_classes():
    runners = []
    for block in blocks("docs/isaac-lab.md", "python"):
        exec(block, names := {})
        runners.append(names["Runner"])
    assert runners == [fastrnn.rl_games.Runner, fastrnn.skrl.Runner]
    named = re.findall(r"fastrnn\.rsl_rl:(\w+)", (ROOT / "docs/isaac-lab.md").read_text())
    assert set(named) == set(fastrnn.rsl_rl.__all__)
