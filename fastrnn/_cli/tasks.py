"""Makes a task's environments, and measures an agent on them."""

from typing import Any

import gymnasium
import torch
from skrl.trainers.torch import SequentialTrainer
from torch import Tensor

from fastrnn._cli.pendulum import Pendulum
from fastrnn.skrl import wrap_env
from fastrnn.skrl._compat import api

EVALUATION_EPISODES = 200
_LONGEST_EPISODE = 10_000  # for a task that has no time limit


def make(name: str | None, count: int, device: torch.device, seed: int) -> Any:
    """The environment of a gymnasium id, or the built-in pendulum."""
    if name is None:
        return Pendulum(count, device, seed)
    try:
        flat = [gymnasium.wrappers.FlattenObservation]  # makes a discrete observation one-hot
        vector: Any = gymnasium.make_vec(name, count, "sync", wrappers=flat)
    except (gymnasium.error.Error, ImportError) as error:
        raise ValueError(f"cannot make the environment {name!r}: {error}") from error
    vector.device = device  # where skrl puts its tensors
    vector.reset(seed=seed * 2**16)  # rows take the seeds that follow
    env = wrap_env(vector, verbose=False)
    env._seed = None  # or skrl 2 would seed it again, with a key of its own
    return env


class Episodes:
    """An environment that lists each finished episode in `finished`, as (transitions, return)."""

    def __init__(self, env: Any) -> None:
        self._env, self._transitions = env, 0
        self._returns = torch.zeros(env.num_envs, 1, device=env.device)
        self.finished: list[tuple[int, float]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, actions: Tensor) -> Any:
        result = _, rewards, terminated, truncated, _ = self._env.step(actions)
        done = terminated | truncated
        self._transitions += len(rewards)
        self._returns += rewards
        self.finished += [(self._transitions, total) for total in self._returns[done].tolist()]
        self._returns[done] = 0
        return result

    def curve(self, points: int = 50) -> list[tuple[int, float]]:
        """The mean return of the episodes that ended in each stretch of transitions."""
        stretches: dict[int, list[tuple[int, float]]] = {}
        for episode in self.finished:
            stretches.setdefault((episode[0] - 1) * points // self._transitions, []).append(episode)
        return [(own[-1][0], sum(r for _, r in own) / len(own)) for own in stretches.values()]


def train(agent: Any, env: Any, timesteps: int, quiet: bool = False) -> None:
    settings = {"headless": True, "close_environment_at_exit": False, "disable_progressbar": quiet}
    SequentialTrainer(env=env, agents=agent, cfg={"timesteps": timesteps, **settings}).train()


def evaluate(agent: Any, env: Any) -> float:
    """The mean return of each environment's first episode, taking the mean or likeliest action."""
    agent._evaluate()
    for model in agent.models.values():
        model.eval()
    agent.reset_states()
    observations, _ = env.reset()
    returns = torch.zeros(env.num_envs, 1, device=env.device)
    running = torch.ones_like(returns, dtype=torch.bool)
    for _ in range(_LONGEST_EPISODE):
        _, outputs = agent._act({api.OBSERVATIONS: observations}, 0, 0)
        actions = outputs.get("mean_actions")
        if actions is None:
            actions = outputs["net_output"].argmax(dim=1, keepdim=True)
        observations, rewards, terminated, truncated, _ = env.step(actions)
        returns += rewards * running
        running &= ~(terminated | truncated)
        if not running.any():
            break
    return returns.mean().item()
