import gymnasium
import numpy as np
import pytest
import torch

from fastrnn._cli.pendulum import EPISODE_STEPS, Pendulum

CPU = torch.device("cpu")


def test_each_step_is_gymnasiums():
    """Both start every step from our state, since a pendulum magnifies any rounding."""
    ours = Pendulum(3, CPU, seed=0)
    theirs = [gymnasium.make("Pendulum-v1") for _ in range(3)]
    for env in theirs:
        env.reset(seed=0)
    for _ in range(EPISODE_STEPS):
        for row, env in enumerate(theirs):
            env.unwrapped.state = np.array([ours.angle[row, 0], ours.speed[row, 0]])
        actions = 1.5 * torch.randn(3, 1) + 3 * ours.speed.sign()  # reaches both limits
        observations, rewards, terminated, truncated, _ = ours.step(actions)
        for row, env in enumerate(theirs):
            observation, reward, *ended, _ = env.step(actions[row].numpy())
            assert rewards[row, 0] == pytest.approx(reward, abs=1e-3)
            assert [terminated[row, 0], truncated[row, 0]] == ended
            if not any(ended):
                found = [*observations[row], ours.speed[row, 0]]
                np.testing.assert_allclose(found, observation, atol=1e-4)
    assert ours.action_space == theirs[0].action_space


def test_an_episode_starts_within_the_step_that_ends_the_last():
    env = Pendulum(2000, CPU, seed=0)
    for _ in range(EPISODE_STEPS):
        observations, *_ = env.step(torch.full((2000, 1), 2.0))
    torch.testing.assert_close(observations[:, :1], env.angle.cos())
    for values, limit in ((env.angle, np.pi), (env.speed, 1)):
        quartiles = values.quantile(torch.linspace(0, 1, 5)) / limit
        torch.testing.assert_close(quartiles, torch.linspace(-1, 1, 5), rtol=0, atol=0.08)
