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


@pytest.mark.parametrize("name", ["sac", "ppo"])
def test_every_arm_trains_and_is_reported(tmp_path, monkeypatch, capsys, name):
    workload = sessions.WORKLOADS[name]
    fewer = {"sac": {"gradient_steps": 1, "batch_size": 2}, "ppo": {"learning_epochs": 1}}[name]
    small = workload._replace(rows=4, memory=min(workload.memory, 80), cfg=workload.cfg | fewer)
    monkeypatch.setitem(sessions.WORKLOADS, name, small)
    flags = "--device cpu --threads 1 --rounds 1 --seconds 0 --soak 10 --workloads"
    training.main([*flags.split(), name, "--out", str(tmp_path)])

    results = json.loads((tmp_path / "training.json").read_text())
    assert [row["arm"] for row in results["training"]] == list(sessions.ARMS)
    reads = {row["arm"]: row["reads"] for row in results["counts"]}
    assert reads.pop("fastrnn") == 0 < min(reads.values())
    assert capsys.readouterr().out.count(f"| {name}") == 4 + 4 + 1
