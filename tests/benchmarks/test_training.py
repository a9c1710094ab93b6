import json

import pytest
import torch

from benchmarks.training import __main__ as training
from benchmarks.training import models, sessions

CPU = torch.device("cpu")


def test_the_segment_loop_computes_what_the_mixin_does(tmp_path):
    workload = sessions.WORKLOADS["ppo"]._replace(rows=3)
    arms = [sessions.Session(workload, arm, CPU, str(tmp_path)) for arm in ("fastrnn", "stock")]
    rows = 3 * models.LENGTH
    inputs = {"observations": torch.randn(rows, 60), "terminated": torch.rand(rows, 1) < 0.1}
    inputs["rnn"] = list(torch.randn(2, 1, rows, 64))
    torch.testing.assert_close(*(arm.agent.policy.train().trunk(inputs)[0] for arm in arms))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on small workloads."""
    fewer = {"sac": {"gradient_steps": 1, "batch_size": 2}, "ppo": {"learning_epochs": 1}}
    for name, cfg in fewer.items():
        workload = sessions.WORKLOADS[name]
        small = workload._replace(rows=4, memory=min(workload.memory, 80), cfg=workload.cfg | cfg)
        monkeypatch.setitem(sessions.WORKLOADS, name, small)
    monkeypatch.setattr(training, "WRITE_INTERVAL", 8)
    flags = "--device cpu --threads 1 --rounds 1 --seconds 0 --out"
    return lambda *more: training.main([*flags.split(), str(tmp_path), *more])


def saved(folder):
    return json.loads((folder / "training.json").read_text())


@pytest.mark.parametrize("name", ["sac", "ppo"])
def test_every_arm_trains_and_is_reported(tmp_path, run, capsys, name):
    run("--soak", "10", "--workloads", name)
    results = saved(tmp_path)
    assert {row["arm"] for row in results["training"]} == sessions.ARMS.keys() - {sessions.EAGER}
    reads = {row["arm"]: row["reads"] for row in results["counts"]}
    assert reads.pop("fastrnn") == 0 < min(reads.values())
    assert results["python"][0]["ms"] > 0
    assert capsys.readouterr().out.count(f"| {name}") == 4 + 4 + 1 + 1


@pytest.mark.parametrize("stage", ["warm_up", "seconds_by_phase"])
def test_a_failed_arm_leaves_the_others_and_commands_add_up(
    tmp_path, run, monkeypatch, capsys, stage
):
    sound = getattr(sessions.Session, stage)

    def refused(session, *arguments):
        if session.arm == "fastrnn":
            raise RuntimeError("no graph")
        return sound(session, *arguments)

    monkeypatch.setattr(sessions.Session, stage, refused)
    flags = "--parts", "timings", "--workloads", "sac", "--arms"
    with pytest.raises(SystemExit, match="1"):
        run(*flags, "fastrnn", sessions.EAGER)
    run(*flags, "stock")
    assert [row["arm"] for row in saved(tmp_path)["training"]] == [sessions.EAGER, "stock"]
    assert "sac: fastrnn failed with RuntimeError: no graph" in capsys.readouterr().out
