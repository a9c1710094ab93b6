"""Each command on a GPU, or on the mock one, with nothing passed over and no graph refused."""

import copy
import json
import re

import pytest
import torch
import yaml

from fastrnn._bench.arms import BASELINES
from fastrnn._cli import RECIPES, bench, check
from fastrnn._cli.training import Training
from fastrnn._rl.graphs.recording import Recording
from tests import mock_gpu
from tests.oracle import to_tf32
from tests.rounding import reference_with_rounded_operands

pytestmark = [
    pytest.mark.device,
    pytest.mark.gpu,
    pytest.mark.first_use,
    pytest.mark.filterwarnings("error:(fastrnn |.*CUDA graph|.*AccumulateGrad)"),
]
ON_POLICY = {"rollouts": 8, "sequence_length": 4, "learning_epochs": 2, "mini_batches": 2}
OFF_POLICY = {"batch_size": 3, "sequence_length": 4, "random_timesteps": 4, "learning_starts": 14}


@pytest.fixture
def train(fastrnn, tmp_path, monkeypatch):
    """Trains a recipe on small batches, and gives what the command printed."""

    def run(agent, flags):
        cfg = yaml.safe_load((RECIPES / f"{agent}.yaml").read_text())
        cfg["agent"] |= ON_POLICY if agent == "ppo" else OFF_POLICY | {"gradient_steps": 1}
        cfg["x-fastrnn"]["num_envs"] = 3
        cfg["memory"]["memory_size"] = -1 if agent == "ppo" else 64
        (tmp_path / "small.yaml").write_text(yaml.safe_dump(cfg))
        return fastrnn(f"train --config small.yaml --timesteps 24 {flags}")

    monkeypatch.setattr("fastrnn._cli.pendulum.EPISODE_STEPS", 10)
    return run


@pytest.fixture
def replayed(monkeypatch):
    """The recordings that have been replayed."""
    found, replay = {}, Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self: replay(found.setdefault(id(self), self)))
    return found


@pytest.mark.parametrize("agent", ["ppo", "sac", "td3", "ddpg"])
def test_trains_resumes_evaluates_and_exports(fastrnn, train, replayed, agent):
    printed = train(agent, "--out run --eval-every 60 --eval-episodes 2")
    assert re.search(r"device: cuda\S*, backend: cuda", printed)
    assert len(replayed) >= 3  # acting, evaluating and the update
    assert "trained on 24 transitions" in fastrnn("train --resume run --timesteps 32")
    returns = [
        float(fastrnn(f"eval run --episodes 2 --device {device}").split()[-1])
        for device in ("cuda", "cpu")
    ]
    if mock_gpu.RUNNING:  # whose random numbers are the CPU's
        assert returns[0] == pytest.approx(returns[1], abs=0.2)
    fastrnn("export run policy.pt")
    assert all(weight.is_cpu for weight in torch.jit.load("policy.pt").parameters())


@pytest.mark.skipif(not mock_gpu.RUNNING, reason="a GPU draws other numbers than the CPU")
@pytest.mark.parametrize("agent", ["ppo", "sac"])
def test_a_short_run_learns_the_cpus_weights(train, replayed, monkeypatch, tmp_path, agent):
    start, run, backend = {}, Training.run, "auto"

    def from_one_start(self, path):
        """The CPU has one generator for both the initial weights and the training."""
        for role, model in self.agent.models.items():
            model.load_state_dict(start.setdefault(role, copy.deepcopy(model.state_dict())))
            for layer in filter(lambda module: hasattr(module, "backend"), model.modules()):
                layer.backend = backend
        torch.manual_seed(1)
        return run(self, path)

    monkeypatch.setattr(Training, "run", from_one_start)

    def change(device, tf32=False):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
            train(agent, f"--device {device} --out {out.name}")
        learnt = torch.load(out / "agent.pt", map_location="cpu")["policy"]
        return torch.cat([(learnt[name] - x).flatten() for name, x in start["policy"].items()])

    expected, exact, rounded = change("cpu"), change("cuda:1"), change("cuda", tf32=True)
    assert len(replayed) >= 6
    assert (exact - expected).norm() < 1e-4 * expected.norm()
    backend = "reference"
    with reference_with_rounded_operands(to_tf32):
        alike = change("cpu")
    assert (rounded - expected).norm() < 3 * (alike - expected).norm()


def test_bench_times_every_route_and_finds_it_right(fastrnn, monkeypatch, saved_routes, tmp_path):
    monkeypatch.setattr(bench, "_SECONDS", 0)
    printed = fastrnn("bench --shape GRU,B=3,T=2,I=4,H=8,done=0.5 --json out.json --save")
    (shape,) = json.loads((tmp_path / "out.json").read_text())["shapes"]
    routes = shape["arms"].keys() - BASELINES.keys()
    assert {"cuda/row", "cuda/cublas", "triton/streamed"} <= routes
    assert all(shape["arms"][name]["device_ms"] > 0 for name in (*routes, "plain"))
    assert "FAILED" not in printed
    assert shape["fastest"] in saved_routes.read_text()


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_check_finds_every_route_right(fastrnn, monkeypatch, whole):
    if not whole:
        one_layer = "check._GPU_LAYERS[:] = [('gru', 'tf32', (4, 8))]; "
        one_layer += "check._CALLS[:] = [(2, 3, True)]; check.work"
        monkeypatch.setattr(check, "_WORKER", check._WORKER.replace("check.work", one_layer))
    printed = fastrnn("check" if whole else "check --backend cuda --backend triton")
    routes = re.findall(r"^(cuda|triton) +ok: route (\w+)", printed, re.MULTILINE)
    assert {("cuda", "row"), ("cuda", "cublas"), ("triton", "resident")} <= set(routes)
