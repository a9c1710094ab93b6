"""TD3 and DDPG from YAML."""

import json

import pytest
import torch
from gymnasium import spaces
from skrl.utils.runner.torch import Runner as StockRunner

from fastrnn.skrl import DDPG_RNN, TD3_RNN, Runner, export_policy
from tests.skrl.lab import ddpg, lab, network, td3, trains_every_weight
from tests.skrl.setups import weights
from tests.skrl.versions import V1, act, evaluating


@pytest.mark.parametrize(
    ("make", "name", "kind"), [(td3, "td3_rnn", TD3_RNN), (ddpg, "DDPG", DDPG_RNN)]
)
def test_trains_and_exports_within_the_bounds(make, name, kind, tmp_path):
    cfg = make(timesteps=10, burn_in=2, **{"class": name})
    runner = Runner(lab(actions=spaces.Box(2, 4, (1,))), cfg)
    assert type(runner.agent) is kind
    assert trains_every_weight(runner)
    export_policy(runner.agent, tmp_path / "policy.pt")
    observations = 100 * torch.randn(4, 3)
    actions, _ = torch.jit.load(tmp_path / "policy.pt")(observations, torch.zeros(1, 4, 8))
    torch.testing.assert_close(actions, act(evaluating(runner.agent), observations)[0])
    assert ((actions >= 2) & (actions <= 4)).all()


def first_actions(**agent):
    """As they are stored in training, in an environment with no bounds."""
    runner = Runner(lab(), td3(timesteps=2, **agent))
    runner.run()
    return runner.agent.memory.tensors["actions"][0]


def noise_of(mean):
    return {"exploration_noise_kwargs": {"mean": mean, "std": 0}}


def test_the_noise_is_added_and_keeps_to_the_action_limit():
    plain = first_actions(exploration_noise=None)
    torch.testing.assert_close(first_actions(**noise_of(0.25)), plain + 0.25)
    assert first_actions(**noise_of(5)).eq(1).all()


def test_the_noise_fades_as_the_version_of_skrl_says():
    scale = {"initial_scale": 0.5}
    fading = {"exploration": scale} if V1 else {"exploration_scheduler": "0.5 - timestep / 2"}
    expected = first_actions(**noise_of(0.1))
    torch.testing.assert_close(first_actions(**noise_of(0.2), **fading), expected)


@pytest.mark.parametrize(
    "change",
    [
        {"burn_in": 2},
        {"policy_delay": 1},
        {"learning_rate": [1e-3, 1e-2]},
        {
            "smooth_regularization_noise": "ornsteinuhlenbecknoise",
            "smooth_regularization_noise_kwargs": {"theta": 0.1, "sigma": 1, "base_scale": 1},
        },
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_key_reaches_the_update(change):
    results = []
    for keys in ({}, change):
        runner = Runner(lab(), td3(timesteps=8, sequence_length=2, learning_starts=6, **keys))
        runner.run()
        results.append(weights(runner.agent.models["critic_1"]))
    assert not any(map(torch.equal, *(each.values() for each in results)))


@pytest.mark.parametrize("make", [td3, ddpg])
def test_with_no_recurrent_layer_the_agent_is_skrls(make):
    cfg = make(timesteps=3, batch_size=4)
    cfg["agent"] = {key: cfg["agent"][key] for key in ("class", "batch_size", "experiment")}
    cfg["models"]["policy"] |= {"class": "DeterministicMixin", "network": network("[4]")}
    [*cfg["models"].values()][-1]["network"][0]["layers"] = [4]  # the critics share a definition
    results = []
    # skrl cannot take models that share a definition, as YAML's aliases make them.
    for kind, given in ((StockRunner, json.loads(json.dumps(cfg))), (Runner, cfg)):
        runner = kind(lab(actions=spaces.Box(-1, 1, (1,))), given)
        runner.run()
        results.append((type(runner.agent), weights(runner.agent.policy)))
    assert results[0][0] is results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)
