import math
import random

import gymnasium
import numpy as np
import pytest
import torch
from skrl.envs.wrappers import torch as stock

from fastrnn.skrl import Runner, evaluate, wrap_env
from tests.skrl import lab
from tests.skrl.environments import Corridor, Logged, Noise, corridors
from tests.skrl.sample_models import Categorical, policy, value
from tests.skrl.setups import SCALERS, ppo, sac, td3
from tests.skrl.versions import interact, training


@pytest.mark.parametrize("wrap", [lambda env: env, wrap_env, stock.wrap_env])
def test_each_row_plays_its_share_of_whole_episodes(wrap):
    """A corridor's episode e has 2 + row steps, and step s pays s + e / 10."""
    agent, env = ppo(Noise()), wrap(corridors())
    assert evaluate(agent, env, 4).tolist() == pytest.approx([3, 6, 3.2, 10])
    assert evaluate(agent, env, 2).tolist() == pytest.approx([3.6, 6.6])  # reset in mid-episode
    assert evaluate(agent, wrap(Corridor()), 3).tolist() == pytest.approx([3, 3.2, 3.4])


@pytest.mark.parametrize("discrete", [False, True])
def test_actions_are_the_mean_or_likeliest_from_each_episodes_own_state(discrete):
    env = Noise(**{"action_space": gymnasium.spaces.Discrete(5)} if discrete else {})
    model = Categorical(env) if discrete else policy(env)
    agent, log = ppo(env, {"policy": model, "value": value(env)}), Logged(Noise(**vars(env)))
    env.step, env.reset = log.step, log.reset
    evaluate(agent, env, 12)
    expected = model.head(model.living_through(log)).detach()
    expected = expected.argmax(-1, keepdim=True) if discrete else expected
    torch.testing.assert_close(log.logged("actions"), expected)


@pytest.mark.parametrize("make", [ppo, sac, td3])
def test_training_goes_on_as_if_nothing_had_happened(make):
    class Drawing(Noise):
        def step(self, actions):
            random.random(), np.random.rand(), torch.rand(1)
            return super().step(actions)

    outcomes = []
    for disturbed in (False, True):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        env = Noise()
        agent = training(make(env, **SCALERS if make is ppo else {}))
        observations = interact(env, agent, range(5))
        for rows in (4, 3) if disturbed else ():
            evaluate(agent, Drawing(num_envs=rows), 5)
        interact(env, agent, range(5, 12), observations)
        drawn = random.random(), np.random.rand()
        outcomes.append([agent.memory.tensors, agent.policy.state_dict(), drawn])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)


def test_the_episodes_that_it_cuts_in_trainings_own_environment_count_as_truncated():
    env = Noise(0.0, 0.0)
    agent = training(ppo(env))
    interact(env, agent, range(3))
    env.rates += 0.5
    evaluate(agent, env, 4)
    env.rates.zero_()
    interact(env, agent, range(3, 6), env.reset()[0])
    assert agent.memory.tensors["truncated"][:6, :, 0].sum(1).tolist() == [0, 0, 4, 0, 0, 0]


def test_a_policy_that_clips_its_samples_has_its_mean_clipped():
    env = Logged(Noise(action_space=gymnasium.spaces.Box(0.25, 0.5, (2,))))
    agent = ppo(env, {"policy": policy(env, clip_actions=True), "value": value(env)})
    inner = Noise(**vars(env.env))
    inner.step, inner.reset = env.step, env.reset
    evaluate(agent, inner, 4)
    expected = agent.policy.head(agent.policy.living_through(env)).detach()
    assert expected.min() < 0.25
    torch.testing.assert_close(env.logged("actions"), expected.clamp(0.25, 0.5))


def test_a_gymnasium_environment_keeps_its_own_seed():
    agent = ppo(Noise(action_space=gymnasium.spaces.Box(-2, 2, (1,))))
    env = gymnasium.make("Pendulum-v1", max_episode_steps=2)
    env.unwrapped.device = agent.device

    def returns(seed):
        env.reset(seed=seed)
        return [evaluate(agent, env, 1).item() for _ in range(2)]

    first, other, again = map(returns, (1, 2, 1))
    assert first == again
    assert len({*first, *other}) == 4


def test_on_a_runners_own_environment():
    env = lab.lab(4)
    assert evaluate(Runner(env, lab.ppo()).agent, env, 6).shape == (6,)


class Late(Corridor):
    """Pays 1 at its last step. Its second observation and reward are `bad`."""

    def __init__(self, last, bad=0.0):
        super().__init__()
        self.last, self.bad = last, bad

    def step(self, action):
        assert np.isfinite(action).all()
        self.steps += 1
        number = self.bad if self.steps == 2 else float(self.steps == self.last)
        return np.float32([number] * 3), number, False, self.steps == self.last, {}


@pytest.mark.slow
def test_no_episode_is_cut():
    assert evaluate(ppo(Noise()), wrap_env(Late(10_005), "gymnasium"), 1).tolist() == [1]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_step_that_is_not_finite_spoils_no_return(bad):
    with pytest.warns(match="counts as 0"):
        assert evaluate(sac(Noise()), wrap_env(Late(5, bad), "gymnasium"), 2).tolist() == [1, 1]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="episodes to be a positive integer, found 0"):
        evaluate(ppo(Noise()), Noise(), 0)
    with pytest.raises(ValueError, match=r"observations of 3 numbers.* found 5.*previous_action"):
        evaluate(ppo(Noise()), wrap_env(Noise(), previous_action=True), 1)
    with pytest.raises(TypeError, match="one of fastrnn's agents"):
        evaluate(object(), Noise(), 1)
