"""Adds up a run's rewards into episodes, and logs each one that ends."""

import collections
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastrnn._cli import tables
from fastrnn._rl.returns import LARGEST_REWARD
from fastrnn.skrl._agents.common.agent import EPISODE_TAGS, STEP_TAGS

_RECENT_EPISODES = 100
_STEPS_A_READ = 64  # of rewards from the device, which the host has to wait for


class EpisodeLog(tables.Table):
    """Appends each episode that ends to a CSV file. A reward that is not finite counts as 0.

    It replaces the agent's own statistics, and passes the same tags and values to `track`.
    """

    def __init__(
        self, path: Path, num_envs: int, track: Callable[[str, list[float]], None] | None = None
    ) -> None:
        super().__init__(path, "length")
        self._track = track
        self._totals = np.zeros((num_envs, 2))  # the return and length of each running episode
        self._unread: dict[int, Tensor] = {}  # by transitions: the rewards, and what ended
        self.recent = collections.deque[float](maxlen=_RECENT_EPISODES)
        self.unsaved: list[float] = []  # the returns since the last checkpoint

    def add(self, transitions: int, rewards: Tensor, done: Tensor) -> None:
        self._unread[transitions] = torch.cat([rewards, done], dim=1)
        if len(self._unread) == _STEPS_A_READ:
            self.write()

    def write(self) -> None:
        """Reads the steps that wait on the device, and logs the episodes that they have ended."""
        unread, self._unread = self._unread, {}
        if not unread:
            return
        steps, ended = torch.stack([*unread.values()]).cpu().numpy(), []
        rewards = np.where(abs(steps[..., 0]) < LARGEST_REWARD, steps[..., 0], 0)
        for transitions, earned, done in zip(unread, rewards, steps[..., 1] != 0, strict=True):
            self._totals[:, 0] += earned
            self._totals[:, 1] += 1
            ended += [(transitions, *episode) for episode in self._totals[done].tolist()]
            self._totals[done] = 0
        self.append((at, f"{total:.7g}", int(length)) for at, total, length in ended)
        self.recent += (returns := [total for _, total, _ in ended])
        self.unsaved += returns
        if self._track:
            spread = rewards.max(1), rewards.min(1), rewards.mean(1)
            lengths = [length for *_, length in ended]
            columns = [x.tolist() for x in spread] + [returns] * 3 + [lengths] * 3
            for tag, values in zip(STEP_TAGS + EPISODE_TAGS, columns, strict=True):
                if values:
                    self._track(tag, values)

    def sync(self) -> None:
        self.write()
        super().sync()


def curve(log: Path, points: int = 50) -> list[tuple[int, float]]:
    """Cuts a log into stretches of transitions, and gives each one's end and mean return."""
    episodes = tables.returns(log)
    stretches = itertools.groupby(episodes, lambda e: (e[0] - 1) * points // episodes[-1][0])
    groups = [list(group) for _, group in stretches]
    return [(group[-1][0], sum(total for _, total in group) / len(group)) for group in groups]
