"""Agents from YAML can be captured, and then train and play as they do eagerly."""

import gymnasium
import pytest
import torch
from gymnasium import spaces
from skrl.envs.wrappers.torch import wrap_env
from torch.utils._pytree import tree_map_only

from fastrnn.skrl import Runner, export_policy
from tests.skrl.graphs import DEVICE, ON_A_GPU
from tests.skrl.lab import Recall, network, play, ppo, sac, slow_but, td3
from tests.skrl.setups import weights

pytestmark = ON_A_GPU


class OnTheGpu(gymnasium.Wrapper):
    device = DEVICE
    unwrapped = property(lambda self: self)

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self, **options):
        return tree_map_only(torch.Tensor, torch.Tensor.cuda, self.env.reset(**options))

    def step(self, actions):
        return tree_map_only(torch.Tensor, torch.Tensor.cuda, self.env.step(actions.cpu()))


AGENTS = {
    "shared": (ppo, {}, None),
    "separate": (ppo, {"value": network("[gru: 4]")}, None),
    "categorical": (ppo, {"policy": "CategoricalMixin"}, spaces.Discrete(2)),
    "multi-categorical": (ppo, {"policy": "MultiCategoricalMixin"}, spaces.MultiDiscrete([2, 3])),
    "normed": (ppo, {"trunk": network("[4, layer_norm, rnn: 4]", activations="silu")}, None),
    "sac": (sac, {}, None),
    "td3": (td3, {}, None),
}


@pytest.mark.parametrize("name", slow_but(AGENTS, "shared", "sac"))
def test_graphed_equals_eager(name, tmp_path, replays):
    make, options, actions = AGENTS[name]
    outcomes = []
    for cuda_graph in (False, True):
        env = wrap_env(OnTheGpu(Recall(4, actions=actions)), "isaaclab", verbose=False)
        runner = Runner(env, make(timesteps=24, cuda_graph=cuda_graph, **options))
        runner.run()
        played = play(runner, env, 12)
        export_policy(runner.agent, tmp_path / "policy.pt")
        runner.run()
        outcomes.append((played, weights(runner.agent.policy)))
    assert len(replays) > 48
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
