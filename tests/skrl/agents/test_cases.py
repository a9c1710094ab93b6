"""Set-ups that users of skrl have reported, and the right outcome of each."""

import warnings

import gymnasium
import pytest
import torch
from skrl.agents.torch.ppo import PPO
from skrl.models.torch import CategoricalMixin, DeterministicMixin, Model
from skrl.resources.schedulers.torch import KLAdaptiveLR
from skrl.utils.spaces.torch import unflatten_tensorized_space
from torch import nn

import fastrnn
from fastrnn.skrl import RecurrentMixin, SquashedGaussianMixin
from tests.skrl.environments import Logged, Noise
from tests.skrl.sample_models import ByHand, Headed, Mixed, critics, policy, shared, value
from tests.skrl.setups import (
    SCALERS,
    frozen_ppo,
    ppo,
    sac,
    scaler,
    train_and_expect_change,
    trainer,
    weights,
)
from tests.skrl.versions import OBSERVATION_SCALER, OBSERVATIONS, spaces

Box = gymnasium.spaces.Box


def slow_sac(env, memory_size=64, clip_actions=False, actions=True, **cfg):
    sizes = {"base": ByHand, "hidden": 128, "length": 16}
    models = {"policy": policy(env, clip_actions=clip_actions, **sizes)}
    models |= critics(env, actions=actions, critic=True, **sizes)
    return sac(env, models, memory_size=memory_size, **scaler("observation", 3), **cfg)


def test_a_critic_that_ignores_the_action_is_an_error_at_start_up():
    env = Noise()
    with pytest.raises(ValueError, match=r"critic_1 does not depend on inputs\['taken_actions'\]"):
        trainer(env, slow_sac(env, actions=False, learning_starts=7000), 1)


def test_with_the_action_joined_those_models_train():
    env = Noise()
    agent = slow_sac(
        env, random_timesteps=10, learning_rate_scheduler=KLAdaptiveLR, clip_actions=True
    )
    nn.init.zeros_(agent.critic_1.head.weight)
    with pytest.warns() as caught:
        train_and_expect_change(env, agent, 20)
    for cause in ("KLAdaptiveLR", "clip_actions=True"):
        assert sum(cause in str(warning.message) for warning in caught) == 1


def test_their_states_take_under_half_of_what_the_policys_did():
    env, size = Noise(), 8000
    agent = slow_sac(env, memory_size=size)
    trainer(env, agent, 1).train()
    assert not any("rnn" in name for name in agent.memory.tensors)
    stored = sum(ring.nbytes for rings in agent._memory.replay._states.values() for ring in rings)
    assert stored < 0.2 * size * env.num_envs * 128 * 4


def test_an_action_fed_into_a_critics_recurrent_layer_is_refused():
    class Early(Mixed):
        def features(self, inputs, role):
            x = inputs[OBSERVATIONS] + inputs["taken_actions"][:, :1]
            return self.recur(self.rnn, x, inputs)

    env = Noise()
    with pytest.raises(
        ValueError, match=r"critic_1 feeds inputs\['taken_actions'\] into its recurrent"
    ):
        trainer(env, sac(env, {"policy": policy(env)} | critics(env, base=Early)), 1)


def test_the_checks_leave_no_trace():
    env = Noise()
    agent = sac(env, **scaler("observation", 3))
    agent.critic_1.head = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(10), agent.critic_1.head)
    parts = agent.critic_1, agent.checkpoint_modules[OBSERVATION_SCALER]
    before = [torch.get_rng_state(), *map(weights, parts)]
    agent.init()
    assert agent.critic_1.calls
    torch.testing.assert_close(
        [torch.get_rng_state(), *map(weights, parts)], before, rtol=0, atol=0
    )
    assert all(weight.grad is None for weight in agent.critic_1.parameters())


def test_a_shared_hand_written_model_whose_length_does_not_divide_the_rollout():
    env = Noise()
    cfg = {"rollouts": 16, "learning_rate_scheduler": KLAdaptiveLR, "time_limit_bootstrap": True}
    train_and_expect_change(env, ppo(env, shared(env, ByHand, length=10), **cfg, **SCALERS), 16)
    agent = frozen_ppo(env, shared(env, ByHand, length=10), rollouts=16, **SCALERS)
    trainer(env, agent, 32).train()
    assert len(agent.steps) == 4


class Board(RecurrentMixin, CategoricalMixin, DeterministicMixin, Model):
    SPACE = gymnasium.spaces.Dict({"cells": Box(0, 1, (2, 2)), "clock": Box(0, 1, (1,))})

    def __init__(self, env):
        Model.__init__(self, **spaces(env))
        CategoricalMixin.__init__(self)
        DeterministicMixin.__init__(self)
        RecurrentMixin.__init__(self, num_envs=env.num_envs, sequence_length=128)
        self.gru, self.head = fastrnn.GRU(5, 8), nn.Linear(8, 4)

    def act(self, inputs, role=""):
        return (CategoricalMixin if role == "policy" else DeterministicMixin).act(
            self, inputs, role=role
        )

    def compute(self, inputs, role=""):
        parts = unflatten_tensorized_space(self.observation_space, inputs[OBSERVATIONS])
        x = torch.cat([parts["cells"].flatten(1), parts["clock"]], dim=1)
        features, outputs = self.recur(self.gru, x, inputs)
        return self.head(features).split(3, dim=1)[role == "value"], outputs


def test_dict_observations_discrete_actions_and_a_sequence_longer_than_the_rollout():
    env = Noise(width=5, observation_space=Board.SPACE, action_space=gymnasium.spaces.Discrete(3))
    models = dict.fromkeys(("policy", "value"), Board(env))
    with pytest.raises(ValueError, match="PPO_RNN"):
        trainer(env, ppo(env, models, PPO), 1).train()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train_and_expect_change(env, ppo(env, models, rollouts=16), 32)
    assert sum("sequences end with the rollout" in str(w.message) for w in caught) == 1


class Streams(RecurrentMixin, Headed):
    """Three streams of substeps, each through the same two layers."""

    def __init__(self, env, width):
        Headed.__init__(self, env, width, 3 * 4, actions=False)
        RecurrentMixin.__init__(self, env.num_envs, 4, layers=["first", "second"] * 3)
        self.first, self.second = fastrnn.LSTM(4, 6), fastrnn.LSTM(6, 4)

    def features(self, inputs, role):
        lasts, outputs = [], None
        for x in inputs[OBSERVATIONS].view(-1, 3, 5, 4).unbind(1):
            for layer in (self.first, self.second):
                x, outputs = self.recur(layer, x, inputs, outputs)
            lasts.append(x[:, -1])
        return torch.cat(lasts, dim=1), outputs


def test_recurrent_layers_as_encoders_of_several_streams():
    env = Noise(width=60, observation_space=Box(-100, 100, (3, 5, 4)))
    models = shared(env, Streams)
    assert len(models["policy"].get_specification()["rnn"]["sizes"]) == 12
    agent = frozen_ppo(env, models)
    trainer(env, agent, 16).train()
    assert len(agent.steps) == 4
    train_and_expect_change(env, ppo(env, models), 8)

    one_for_each_sequence = [
        torch.zeros(size) for size in models["policy"].get_specification()["rnn"]["sizes"]
    ]
    inputs = {OBSERVATIONS: torch.zeros(32, 60), "rnn": one_for_each_sequence}
    with pytest.raises(ValueError, match=r"\(1, 32, 6\).*found \[\(1, 4, 6\).*a row for each step"):
        models["policy"].act(inputs, role="policy")


class Camera(RecurrentMixin, Headed):
    SPACE = gymnasium.spaces.Dict({"camera": Box(0, 1, (6, 6, 3)), "robot": Box(-1, 1, (2,))})

    def __init__(self, env, width, recurrent=True):
        Headed.__init__(self, env, width, 8, actions=False)
        RecurrentMixin.__init__(self, env.num_envs, 4)
        self.eyes = nn.Sequential(nn.LazyConv2d(2, 3), nn.Flatten(), nn.LazyLinear(6))
        self.gru = fastrnn.GRU(8, 8) if recurrent else None

    def features(self, inputs, role):
        parts = unflatten_tensorized_space(self.observation_space, inputs[OBSERVATIONS])
        x = torch.cat([self.eyes(parts["camera"].permute(0, 3, 1, 2)), parts["robot"]], dim=1)
        return self.recur(self.gru, x, inputs) if self.gru else (x, {})


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_camera_and_a_robot_state_with_lazy_layers(recurrent):
    env = Noise(width=110, observation_space=Camera.SPACE, num_envs=1)

    def build(clip_actions):
        models = {"policy": policy(env, Camera, recurrent=recurrent)}
        models["value"] = value(env, Camera, recurrent=recurrent, clip_actions=clip_actions)
        for role, model in models.items():
            model.init_state_dict(role=role)
        return ppo(env, models, rollouts=32)

    with pytest.raises(ValueError, match="clip_actions=False on the value model"):
        trainer(env, build(clip_actions=True), 1)
    train_and_expect_change(env, build(clip_actions=False), 32)


class Deadline(Noise):
    """The only reward comes at the time limit, for having done as the first step showed."""

    num_envs, action_space = 16, Box(-1, 1, (1,))

    def reset(self):
        self.cue, self.steps = torch.randint(2, (self.num_envs, 1)) * 2.0 - 1, 0
        return nn.functional.pad(self.cue, (0, 2)), {}

    def step(self, actions):
        self.steps += 1
        late = torch.full((self.num_envs, 1), self.steps == 3)
        rewards = late * self.cue * actions.clamp(-1, 1)
        shown = self.reset()[0] if self.steps == 3 else torch.eye(3)[[self.steps] * self.num_envs]
        return shown, rewards, torch.zeros_like(late), late, {}


@pytest.mark.parametrize("make", [ppo, sac])
def test_a_reward_that_comes_only_at_the_time_limit_is_learnt(make):
    class Deeper(Mixed):
        def __init__(self, *args, **kwargs):
            Mixed.__init__(self, *args, cell="gru", **kwargs)
            self.head = nn.Sequential(
                nn.Linear(self.head.in_features, 32), nn.Tanh(), nn.Linear(32, 1)
            )

    env = Deadline()
    models = {"policy": policy(env, Deeper, SquashedGaussianMixin)}
    if make is ppo:
        agent = ppo(
            env,
            models | {"value": value(env, Deeper)},
            learning_rate=0.01,
            time_limit_bootstrap=False,
        )
    else:
        cfg = {"learning_rate": 0.01, "batch_size": 32, "keywords": {"time_limit_bootstrap": False}}
        agent = sac(env, models | critics(env, base=Deeper), **cfg)
    trainer(env, agent, 240).train()
    played = Logged(Deadline())
    trainer(played, agent, 12).eval()
    assert played.logged("rewards").sum(0).mean() / 4 > 0.7  # of 1; no memory gives 0
