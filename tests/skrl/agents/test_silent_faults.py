"""What would spoil a run without a word."""

import math
import warnings

import gymnasium
import pytest
import torch
from torch import nn

from benchmarks.training.counting import counted
from tests.skrl.agents.test_sac import assert_features_are_lived
from tests.skrl.environments import Logged, Noise
from tests.skrl.sample_models import Categorical, policy, value
from tests.skrl.setups import SCALERS, ddpg, ppo, sac, scaler, td3, train_and_expect_change, trainer
from tests.skrl.versions import OBSERVATION_SCALER, act, interact, needs_v2, set_training, training


class Faulty(Noise):
    """Row 5 gives `bad` once, as its reward or in its observation of `timestep`."""

    num_envs, timestep = 8, 3

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        self.steps = getattr(self, "steps", 0) + 1
        if self.source == "rewards" and self.steps == self.timestep + 1:
            rewards[5] = self.bad
        if self.source == "observations" and self.steps == self.timestep:
            observations[5, 1] = self.bad
        return observations, rewards, *rest


@pytest.mark.parametrize(
    ("make", "source", "bad", "timestep"),
    [
        (ppo, "observations", math.nan, 3),
        (ppo, "observations", math.inf, 8),  # the one that ends a rollout
        (ppo, "rewards", math.inf, 7),
        (sac, "observations", math.nan, 3),
        (sac, "rewards", math.nan, 3),
        (td3, "rewards", -math.inf, 4),
        (ddpg, "observations", -math.inf, 4),
    ],
)
def test_a_nan_is_named_and_training_goes_on_without_a_read(tmp_path, make, source, bad, timestep):
    env = Logged(Faulty(source=source, bad=bad, timestep=timestep))
    cfg = {
        "experiment": {"directory": str(tmp_path), "write_interval": 99, "checkpoint_interval": 0}
    }
    cfg |= SCALERS | {"learning_epochs": 1} if make is ppo else scaler("observation", 3)
    agent = make(env, **cfg, **{} if make is ppo else {"batch_size": 32})
    run, before = trainer(env, agent, 12), agent.policy.head.weight.clone()
    with pytest.warns() as caught, counted() as counts:
        run.train()
    (warning,) = caught
    assert f"{source} of environment 5 were NaN or infinite by timestep {timestep}" in str(warning)
    assert not counts.reads
    assert env.logged("actions").isfinite().all()
    assert not agent.policy.head.weight.equal(before)
    for part in (*agent.models.values(), agent.checkpoint_modules[OBSERVATION_SCALER]):
        assert all(tensor.isfinite().all() for tensor in part.state_dict().values())
    assert all(math.isfinite(sum(data)) for data in agent.tracking_data.values())


@pytest.mark.parametrize("make", [ppo, sac])
@pytest.mark.filterwarnings("ignore:the rewards")
def test_the_bad_step_changes_no_weight(make):
    """Nothing but that step's own losses reads the action that is stored with it."""
    learnt = []
    for shift in (0, 1):
        torch.manual_seed(0)
        env = Faulty(source="rewards", bad=math.nan)
        agent = training(make(env, **{} if make is ppo else {"batch_size": 64}))
        observations = interact(env, agent, range(5))
        agent.memory.tensors["actions"][3, 5] += shift
        interact(env, agent, range(5, 10), observations)
        learnt.append([model.state_dict() for model in agent.models.values()])
    torch.testing.assert_close(*learnt, rtol=0, atol=0)


@needs_v2
def test_a_nan_in_the_privileged_state_with_discrete_actions():
    spaces = gymnasium.spaces
    env = Noise(state_space=spaces.Box(0, 1e4, (2,)), action_space=spaces.Discrete(3))
    env.state = lambda: torch.tensor([[1.0, 2], [1, math.nan], [3, 4], [5, 6]])
    agent = ppo(env, {"policy": Categorical(env), "value": value(env, privileged=True)})
    with pytest.warns(match="privileged states of environment 1"):
        train_and_expect_change(env, agent, 8)


@pytest.mark.parametrize("make", [ppo, sac])
def test_a_step_whose_gradient_is_nan_is_skipped(make):
    env, factors = Noise(), iter([math.nan])
    agent = make(env)
    agent.policy.head.weight.register_hook(lambda grad: grad * next(factors, 1))
    with pytest.warns(match="gradients were NaN or infinite"):
        train_and_expect_change(env, agent, 10)


@pytest.mark.parametrize("make", [ppo, sac])
@pytest.mark.parametrize("rows", [4, 2])
def test_an_evaluation_in_between_leaves_training_undisturbed(make, rows):
    outcomes = []
    for disturbed in (False, True):
        torch.manual_seed(0)
        env = Noise(termination=0.1, truncation=0, reuse=True)
        agent = training(make(env))
        observations = interact(env, agent, range(5))
        if disturbed:
            set_training(agent, False)
            with torch.random.fork_rng():
                for _ in range(3):
                    act(agent, torch.randn(rows, 3))
                agent.reset_states()
            set_training(agent, True)
        interact(env, agent, range(5, 10), observations)
        outcomes.append([agent.memory.tensors, agent.policy.state_dict()])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)


def test_an_evaluation_that_steps_the_same_environment_ends_its_episodes():
    env = Logged(Noise(termination=0, truncation=0))
    agent = training(sac(env, learning_rate=0.0, learning_starts=0))
    observations = interact(env, agent, range(5))
    set_training(agent, False)
    observations = interact(env, agent, range(1, 3), observations)
    set_training(agent, True)
    del env.log[5:]
    env.log[-1]["truncated"].fill_(True)
    for model in agent.models.values():
        model.calls.clear()
    interact(env, agent, range(5, 14), observations)
    assert agent.memory.tensors["truncated"][:14].equal(env.logged("truncated"))
    assert_features_are_lived(env, agent)


class Jitter(nn.Module):
    def forward(self, x):
        return x + self.training


def before_the_head(layer):
    def make(env):
        model = policy(env)
        model.head = nn.Sequential(layer, model.head)
        return model

    return make


@pytest.mark.parametrize(
    ("make_policy", "named"),
    [
        (lambda env: policy(env, num_layers=2, dropout=0.5), "layer 'rnn' (LSTM)"),
        (before_the_head(nn.Dropout(0.1)), "layer 'head.0' (Dropout)"),
        (before_the_head(nn.BatchNorm1d(8)), "layer 'head.0' (BatchNorm1d)"),
        (before_the_head(Jitter()), "layer 'head.0' (Jitter)"),
        (before_the_head(nn.Dropout(0.0)), None),
    ],
)
def test_a_layer_that_acts_otherwise_than_it_trains_is_named_once(make_policy, named):
    env = Noise()
    agent = ppo(env, {"policy": make_policy(env), "value": value(env)}, learning_epochs=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(env, agent, 16).train()
    assert [named in str(warning.message) for warning in caught] == [True] * bool(named)


def test_more_minibatches_than_sequences():
    env = Noise(num_envs=3)
    with pytest.warns(match="mini_batches is 8, but a rollout has 3 sequences"):
        trainer(env, ppo(env, rollouts=4, mini_batches=8), 1).train()


@pytest.mark.parametrize("make", [ppo, sac])
def test_float64_from_the_environment(make):
    class Double(Noise):
        def reset(self):
            return super().reset()[0].double(), {}

        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, rewards.double(), *rest

    env = Double()
    train_and_expect_change(env, make(env, **scaler("observation", 3)), 10)
