"""The off-policy base: burn-in, demonstrations and random steps."""

import gymnasium
import pytest
import torch

from tests.skrl.agents.test_sac import (
    SETUPS,
    assert_features_are_lived,
    in_the_loss,
    marking_calls_that_learn,
    run,
)
from tests.skrl.environments import Logged, Noise
from tests.skrl.sample_models import ByHand, policy
from tests.skrl.setups import ddpg, sac, td3, trainer
from tests.skrl.versions import OBSERVATIONS, interact, training


@pytest.mark.parametrize(
    ("make", "setup", "burn_in"),
    [(sac, "unlike", 3), (sac, "by hand", 8), (td3, None, 6), (ddpg, None, 1)],
)
def test_with_a_burn_in_training_sees_what_acting_saw(make, setup, burn_in):
    env = Logged(Noise())
    options = {"memory_size": burn_in + 9, "keywords": {"burn_in": burn_in}, "learning_rate": 0.0}
    agent = make(env, setup and SETUPS[setup](env), **options)
    run(env, agent, 2 * burn_in + 24)
    assert_features_are_lived(env, agent)


def test_a_burn_in_runs_todays_weights_from_the_stored_state_and_is_not_trained_on():
    env = Logged(Noise(termination=0, truncation=0))
    cfg = {"learning_rate": 0.0, "learning_starts": 99, "batch_size": 32}
    agent = sac(env, keywords={"burn_in": 3}, **cfg)
    critic, layer = agent.critic_1, torch.nn.LSTM(3, 8)
    marking_calls_that_learn(critic)
    run(env, agent, 12)
    observations = env.logged("observations")
    layer.load_state_dict(critic.rnn.state_dict())
    _, stored = layer(observations[:4])
    for each in (critic.rnn, layer):
        each.weight_ih_l0.data.mul_(2)  # as if it had learnt since
    critic.calls.clear()
    interact(env, agent, [99], env.last)

    (where,) = in_the_loss(env, critic)
    assert set((where // env.num_envs).tolist()) == set(range(3, 11))
    expected = torch.cat([layer(observations[:7])[0], layer(observations[4:], stored)[0][3:]])
    features = next(features for inputs, features in critic.calls if inputs["learning"])
    torch.testing.assert_close(features, expected.flatten(0, 1)[where])


def test_a_burn_in_that_cannot_be_served_is_named():
    env = Noise()
    for options, message in (
        ({"keywords": {"burn_in": -1}}, "whole number of steps, found -1"),
        ({"keywords": {"burn_in": 25}}, "the burn-in and two sequences, 33, or more"),
        (
            {
                "keywords": {"burn_in": 3},
                "models": SETUPS["alike"](env) | {"policy": policy(env, ByHand)},
            },
            "multiple of sequence_length, 4, found 3: policy is written by hand",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            trainer(env, sac(env, **options), 1).train()


def demonstrate(env, memory, steps):
    """On another environment, whose log begins `env`'s own."""
    other = Logged(Noise())
    other.generator.manual_seed(len(env.log) + 2)
    other.reset()
    for _ in range(steps):
        other.step(torch.randn(4, 2))
        sample = dict(other.log[-1])
        memory.add_samples(**{OBSERVATIONS: sample.pop("observations")}, **sample)
    other.log[-1]["truncated"].fill_(True)
    env.log[:0] = other.log


@pytest.mark.parametrize(("setup", "burn_in"), [("unlike", 0), ("by hand", 0), ("alike", 2)])
def test_demonstrations_are_trained_on_and_the_agents_steps_replay_as_lived(setup, burn_in):
    env = Logged(Noise())
    cfg = {"learning_rate": 0.0, "learning_starts": 0, "batch_size": 48}
    agent = sac(env, SETUPS[setup](env), memory_size=24, keywords={"burn_in": burn_in}, **cfg)
    marking_calls_that_learn(agent.critic_1)
    training(agent)
    for model in agent.models.values():
        model.calls.clear()
    demonstrate(env, agent.memory, 5)
    observations = interact(env, agent, range(6))
    demonstrate(env, agent.memory, 7)
    interact(env, agent, range(6, 26), observations)

    assert_features_are_lived(env, agent)
    trained = set((torch.cat(in_the_loss(env, agent.critic_1)) // env.num_envs).tolist())
    assert trained >= {*range(12), *range(12 + burn_in, 12 + 20)}


def test_a_part_of_a_step_is_refused():
    env = Noise()
    agent = training(sac(env))
    agent.memory.add_samples(rewards=torch.ones(3, 1))
    with pytest.raises(ValueError, match=r"whole steps of 4 rows, .* found a step of only 3"):
        interact(env, agent, [0])
    agent.memory.reset()
    interact(env, agent, [0])
    assert len(agent.memory) == 4


@pytest.mark.parametrize("make", [sac, td3])
def test_random_steps_all_differ_within_each_bound_and_follow_the_seed(make):
    low, high = torch.tensor([[3, -9], [4, -8.0]])
    taken = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        env = Logged(Noise(action_space=gymnasium.spaces.Box(low.numpy(), high.numpy())))
        trainer(env, make(env, random_timesteps=32, learning_starts=99), 32).train()
        taken.append(env.logged("actions"))
    assert len(taken[0].flatten(0, 1).unique(dim=0)) == 32 * 4
    assert taken[0].equal(taken[0].clamp(low, high))
    assert taken[0].equal(taken[1])
    assert not taken[0].equal(taken[2])
