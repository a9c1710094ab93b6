"""`evaluate`, which measures an agent's returns."""

import warnings
from typing import Any

import torch
from skrl.utils.spaces.torch import compute_space_size
from torch import Tensor

from fastrnn._rl import random_numbers
from fastrnn.skrl._compat import api, environments
from fastrnn.skrl._compat.runner import seed_environment
from fastrnn.skrl._environments import wrap_env
from fastrnn.skrl._models import calls


@torch.no_grad()
def evaluate(agent: Any, env: Any, episodes: int) -> Tensor:
    """Plays whole episodes with the mean or likeliest action, and returns each one's return.

    The agent's mode, recurrent states, memory and statistics, and the random numbers of torch,
    NumPy and Python, are afterwards as they were. So training can go on. If `env` is training's
    own, reset it afterwards: the episodes that were under way then count as truncated.

    Args:
        agent: one of fastrnn's agents.
        env: anything that `wrap_env` takes. It is reset, and must end its episodes by itself. To
            choose the episodes of a gymnasium environment, call its `reset(seed=...)` first, and
            pass it unwrapped.
        episodes: shared evenly among the environments, since the first to end are the short ones.

    Returns:
        `[episodes]` in float64, in the order that they ended. A reward that is not finite counts
        as 0, with a warning.

    Example:
        >>> import gymnasium
        >>> from fastrnn.skrl import Runner, evaluate, wrap_env
        >>> network = [{"name": "net", "input": "OBSERVATIONS", "layers": [{"gru": 8}]}]
        >>> policy = {"class": "CategoricalMixin", "network": network, "output": "ACTIONS"}
        >>> trainer = {"close_environment_at_exit": False}
        >>> cfg = {"models": {"policy": policy}, "agent": {"class": "PPO"}, "trainer": trainer}
        >>> agent = Runner(wrap_env(gymnasium.make("CartPole-v1"), verbose=False), cfg).agent
        >>> evaluate(agent, gymnasium.make_vec("CartPole-v1", 2, "sync"), episodes=3).shape
        torch.Size([3])
    """
    if not hasattr(agent, "_playing"):
        raise TypeError(f"expected one of fastrnn's agents, found {type(agent)}")
    if isinstance(episodes, bool) or not hasattr(episodes, "__index__") or episodes < 1:
        raise ValueError(f"expected episodes to be a positive integer, found {episodes!r}")
    given, env = env, wrap_env(env, verbose=False)
    if env is not given:  # skrl 2 would seed it as training's was, and alike at every call
        seed_environment(env, None)
    _check_observations(agent.observation_space, env.observation_space)
    rows, returns = env.num_envs, []
    left = (torch.arange(episodes, device=env.device) % rows).bincount(minlength=rows)[:, None]
    totals = torch.zeros(rows, 1, dtype=torch.float64, device=env.device)
    with random_numbers.restored(agent.device), agent._playing(rows):
        environments.allow_reset(env)
        observations, _ = env.reset()
        while left.any():
            results = api.play(agent, env, observations.to(agent.device))
            actions = calls.best_actions(agent.policy, *results).to(env.device)
            observations, rewards, terminated, truncated, _ = env.step(actions)
            if not rewards.isfinite().all():
                warnings.warn("a reward was NaN or infinite, and counts as 0", stacklevel=3)
            totals += rewards.reshape(rows, 1).nan_to_num(0, 0, 0)
            if (done := terminated.logical_or(truncated).reshape(rows, 1)).any():
                counted = done & (left > 0)
                returns.append(totals[counted])
                left -= counted.long()
                totals.masked_fill_(done, 0)
                agent.reset_states(done)
                if rows == 1:  # as skrl's trainers do; one that has reset itself ignores it
                    observations, _ = env.reset()
    return torch.cat(returns)


def _check_observations(*spaces: Any) -> None:
    if all(space is not None for space in spaces):
        expected, found = (compute_space_size(space, occupied_size=True) for space in spaces)
        if expected != found:
            raise ValueError(
                f"expected observations of {expected} numbers, as the agent's are, found {found}: "
                "wrap the environment as training's, with any previous_action and previous_reward"
            )
