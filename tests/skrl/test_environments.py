import gymnasium
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from skrl.envs.wrappers import torch as stock

from fastrnn.skrl import Runner, wrap_env
from tests.skrl.environments import Logged, corridors
from tests.skrl.lab import ppo


def assert_resets_within_the_step(env):
    env = Logged(env)
    env.reset()
    for _ in range(9):
        env.step(torch.zeros(3, 2, device=env.device))
    env.close()
    expected = [[[row, *divmod(step, 2 + row)] for row in range(3)] for step in range(9)]
    assert env.logged("observations").tolist() == expected
    assert env.logged("rewards").min() >= 1


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environment_resets_within_the_step(kind, mode):
    assert_resets_within_the_step(wrap_env(corridors(kind, autoreset_mode=mode), verbose=False))


def test_skrls_does_not():
    with pytest.raises(AssertionError):
        assert_resets_within_the_step(stock.wrap_env(corridors(), verbose=False))


def test_a_wrapped_one_must_do_so_by_itself():
    statistics = gymnasium.wrappers.vector.RecordEpisodeStatistics
    right = statistics(corridors(autoreset_mode=AutoresetMode.SAME_STEP))
    assert_resets_within_the_step(wrap_env(right, verbose=False))
    native = gymnasium.make_vec("CartPole-v1", 2, "vector_entry_point")
    for wrong in (statistics(corridors()), native):
        with pytest.raises(ValueError, match=r"AutoresetMode\.SAME_STEP"):
            wrap_env(wrong, verbose=False)


def test_discrete_actions():
    env = wrap_env(gymnasium.make_vec("CartPole-v1", 2, "sync"), verbose=False)
    env.reset()
    observations, *_ = env.step(torch.tensor([[0], [1]], device=env.device))
    assert observations[0, 1] < 0 < observations[1, 1]  # the carts' velocities


def test_the_runner_mends_skrls_own_wrapper():
    env = stock.wrap_env(corridors(), verbose=False)
    Runner(env, ppo())
    assert_resets_within_the_step(env)
