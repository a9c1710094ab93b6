"""Agents from YAML can be captured, and then train and play as they do eagerly."""

import pytest
import torch
from gymnasium import spaces

from fastrnn.skrl import Runner, export_policy
from tests.skrl import tape
from tests.skrl.lab import lab, network, play, ppo, sac, slow_but, td3
from tests.skrl.setups import weights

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
def test_graphed_equals_eager(name, tmp_path):
    make, options, actions = AGENTS[name]
    outcomes, replays = [], []
    for cuda_graph in (False, True):
        with tape.installed():
            env = lab(actions=actions)
            runner = Runner(env, make(timesteps=24, cuda_graph=cuda_graph, **options))
            runner.run()
            played = play(runner, env, 12)
            export_policy(runner.agent, tmp_path / "policy.pt")
            runner.run()
        outcomes.append((played, weights(runner.agent.policy)))
        replays.append(tape.Tape.replays)
    assert replays[1] - replays[0] > 48
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
