"""Plays the episodes that measure an agent, during a run and after it."""

import contextlib
import functools
from typing import Any

import gymnasium
import torch
from gymnasium.wrappers import TimeLimit
from torch import Tensor

from fastrnn._cli import tasks
from fastrnn._cli.settings import Settings
from fastrnn._rl import random_numbers
from fastrnn.skrl import evaluate

LONGEST_EPISODE = 10_000  # steps, for a task whose episodes never end
_PENDULUMS = 200  # at once: they are rows of one tensor


class Evaluation:
    """Plays the same episodes at each call, in no more environments than the run trains in.

    Each episode has a seed of its own, so the number of environments does not change the result.
    """

    def __init__(self, settings: Settings, episodes: int, seed: int | None = None) -> None:
        self._settings, self._episodes = settings, episodes
        self._seed = settings.evaluation_seed if seed is None else seed
        self._env: Any = None  # gymnasium's, from the first call until `close`
        self._longest, self._has_measured_length = LONGEST_EPISODE, False
        self.cut_at: int | None = None  # the length at which the last call cut an episode

    def returns(self, agent: Any) -> Tensor:
        """Returns each episode's return. Training's random numbers are afterwards as they were."""
        with random_numbers.restored(agent.device):
            if self._settings.own["env"] is None:
                count = min(self._episodes, _PENDULUMS)
                env = self._settings.environments(count, agent.device, self._seed)
                return evaluate(agent, env, self._episodes)
            returns = self._play(agent)
            if self.cut_at and not self._has_measured_length:
                # A task may count its own steps, with no TimeLimit to show for it.
                self.close()
                self._has_measured_length = True
                if (own := self._random_episode_length(10 * self._longest)) > self._longest:
                    self._longest = 2 * own
                    returns = self._play(agent)
            return returns

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()

    def _play(self, agent: Any) -> Tensor:
        count, returns = min(self._episodes, self._settings.own["num_envs"]), []
        if self._env is None:
            cut = functools.partial(Cut, longest=self._longest)
            self._env = self._settings.environments(count, agent.device, self._seed, outer=cut)
        vector, self.cut_at = self._env.unwrapped, None
        for first in range(0, self._episodes, count):
            seeds = [tasks.episode_seed(self._seed, first + row) for row in range(count)]
            random_numbers.seed(seeds[0])  # for a task that draws on the global generators
            vector.reset(seed=seeds)
            counted = min(count, self._episodes - first)
            returns.append(evaluate(agent, self._env, counted))
            if any(vector.get_attr("has_cut")[:counted]):
                self.cut_at = self._longest
        return torch.cat(returns)

    def _random_episode_length(self, most: int) -> int:
        """Returns the steps of an episode of random actions, or 0 if it outlasts `most` steps."""
        made = self._settings.environments(1, torch.device("cpu"), 0, vectorization="sync")
        with contextlib.closing(made):
            (env,) = made.unwrapped.envs
            env.reset(seed=0)
            env.action_space.seed(0)
            ended = (any(env.step(env.action_space.sample())[2:4]) for _ in range(most))
            return next((steps for steps, done in enumerate(ended, 1) if done), 0)


class Cut(gymnasium.Wrapper):
    """Ends an episode after `longest` steps, unless the task has a time limit of its own."""

    def __init__(self, env: Any, longest: int) -> None:
        super().__init__(env)
        while isinstance(env, gymnasium.Wrapper) and not isinstance(env, TimeLimit):
            env = env.env
        self._longest = None if isinstance(env, TimeLimit) else longest
        self.has_cut = False  # since the last seed

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._steps, self.has_cut = 0, self.has_cut and seed is None
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        cut = self._steps == self._longest and not (terminated or truncated)
        self.has_cut |= cut
        return observation, reward, terminated, truncated or cut, info
