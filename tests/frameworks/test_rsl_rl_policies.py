"""Policies of the user's, and Isaac Lab 2's exporters, up to rsl_rl 3."""

import copy

import onnxruntime
import pytest
import torch
from rsl_rl.modules import ActorCriticRecurrent
from rsl_rl.utils import unpad_trajectories
from torch import nn

from fastrnn.rsl_rl._versions import STATE
from tests.frameworks.checks import SMALL, assert_declines, assert_learns_as_stock
from tests.frameworks.rsl_rl_runs import ROWS, build, training

pytestmark = pytest.mark.filterwarnings("error:fastrnn leaves")


def using(kind):
    return training(then=lambda runner: setattr(runner.alg.policy, "__class__", kind))


class Noisy(ActorCriticRecurrent):
    def act(self, seen, **keywords):
        return super().act(seen + 0.1 * torch.randn_like(seen), **keywords)


class Decaying(ActorCriticRecurrent):
    def evaluate(self, seen, masks=None, **keywords):
        if masks is not None:
            keywords[STATE] = [0.5 * part for part in keywords[STATE]]
        return super().evaluate(seen, masks, **keywords)


@pytest.mark.parametrize("kind", [Noisy, Decaying])
def test_a_policy_of_the_users_is_served(kind, calls):
    assert_learns_as_stock(using(kind))
    assert set(calls) == {ROWS}


class Bypassing(ActorCriticRecurrent):
    def evaluate(self, seen, masks=None, **keywords):
        if masks is None:
            return super().evaluate(seen)
        x = seen if torch.is_tensor(seen) else seen["policy"]
        return self.critic(unpad_trajectories(self.memory_c.rnn(x, keywords[STATE])[0], masks))


def test_a_policy_that_calls_the_layer_itself_keeps_its_padding():
    assert_declines(using(Bypassing), "a call of the memory's forward", tolerance=1e-5)


class Exported(nn.Module):
    """Isaac Lab's exporters copy the layer and the MLP, and tell the cell by its class's name."""

    def __init__(self, policy):
        super().__init__()
        self.layer, self.head = (
            copy.deepcopy(policy.memory_a.rnn).cpu(),
            copy.deepcopy(policy.actor),
        )
        self.forward = getattr(self, type(self.layer).__name__.lower())

    def lstm(self, x, h, c):
        out, (h, c) = self.layer(x.unsqueeze(0), (h, c))
        return self.head(out.squeeze(0)), h, c

    def gru(self, x, h):
        out, h = self.layer(x.unsqueeze(0), h)
        return self.head(out.squeeze(0)), h


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("opset", [None, 11, 18], ids=["jit", "onnx 11", "onnx 18"])
def test_isaac_labs_way_of_exporting_writes_the_policy(cell, opset, tmp_path):
    sizes, path = SMALL._replace(cell=cell, layers=2), str(tmp_path / "policy")
    runner, stock = build(True, "PPO", sizes), build(False, "PPO", sizes).alg.policy
    runner.learn(1)
    stock.load_state_dict(runner.alg.policy.state_dict())
    inputs = torch.randn(1, 5), *torch.randn(2 if cell == "lstm" else 1, 2, 1, 8)
    if opset:
        # Opset 11 is from the releases whose torch exported by tracing.
        older = {"dynamo": False} if opset == 11 else {}
        torch.onnx.export(Exported(runner.alg.policy), inputs, path, opset_version=opset, **older)
        session = onnxruntime.InferenceSession(path)
        fed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
        found = tuple(map(torch.from_numpy, session.run(None, fed)))
    else:
        torch.jit.script(Exported(runner.alg.policy)).save(path)
        assert "fastrnn::" not in str(torch.jit.load(path).inlined_graph)
        found = torch.jit.load(path)(*inputs)
    torch.testing.assert_close(found, Exported(stock)(*inputs))
