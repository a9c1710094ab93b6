import json

import pytest

from benchmarks import learning
from tests.processes import ROOT


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setitem(
        learning.ROWS, "cartpole-ppo", learning.Row("CartPole P", "ppo-control", 1024, True)
    )
    for module in ("", ".train"):
        monkeypatch.setattr(f"fastrnn._cli{module}.EPISODES", 2)


def test_every_arm_runs_once_for_the_settings_that_it_has(brief, monkeypatch, tmp_path, capsys):
    flags = ["--tasks", "cartpole-ppo", "--seeds", "1", "--out", str(tmp_path)]
    learning.main([*flags, "--arms", *learning.ARMS])
    runs = json.loads((tmp_path / "learning.json").read_text())["runs"]
    assert [run["arm"] for run in runs] == list(learning.ARMS)
    assert all(run["curve"] and run["return"] >= 8 for run in runs)  # the pole's quickest fall
    assert capsys.readouterr().out.count("| CartPole P") == len(learning.ARMS) - 1
    assert (tmp_path / "learning.png").stat().st_size

    monkeypatch.setattr(learning, "learn", None)
    learning.main(flags)
    monkeypatch.setitem(
        learning.ROWS, "cartpole-ppo", learning.Row("CartPole P", "ppo-control", 2048, True)
    )
    assert not learning.current_runs(tmp_path / "learning.json")


def test_the_published_figures_are_those_of_the_recipes_that_ship():
    path = ROOT / "benchmarks/results/learning.json"
    assert learning.current_runs(path) == json.loads(path.read_text())["runs"]
