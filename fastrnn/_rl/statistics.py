"""Statistics that stay on the device until someone looks."""

import itertools
import math

import torch
from torch import Tensor

from fastrnn._rl.returns import LARGEST_REWARD

Tags = tuple[str, ...]

_RECENT_EPISODES = 100  # as in skrl
_ROWS_IN_A_BLOCK = 128  # a tensor of its own takes 512 bytes on a GPU, however short


def spread(values: Tensor) -> list[Tensor]:
    """The largest, the smallest and the mean."""
    least, most = values.aminmax()
    return [most, least, values.mean()]


class DeviceLog:
    """A list of rows on the device."""

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []
        self._rows: list[Tensor] = []

    def append(self, row: Tensor) -> None:
        if len(self._rows) == _ROWS_IN_A_BLOCK:
            self._blocks.append(torch.stack(self._rows))
            self._rows.clear()
        self._rows.append(row)

    def read(self, tags: Tags) -> dict[str, list[float]]:
        """By column: a list for each of thousands of rows would wake the garbage collector."""
        columns = torch.cat([*self._blocks, torch.stack(self._rows)]).T.tolist()
        if len(columns) > len(tags):
            columns = [list(itertools.compress(column, columns[-1])) for column in columns]
        return {tag: column for tag, column in zip(tags, columns, strict=False) if column}


class Episodes:
    """The return and length of each running episode, and of the latest that have finished."""

    @torch.inference_mode(False)
    def __init__(self, rows: int, device: torch.device) -> None:
        self.rows = rows
        self._totals = torch.zeros(_RECENT_EPISODES + rows, 2, device=device)
        self._finished = torch.zeros(_RECENT_EPISODES + rows, dtype=torch.bool, device=device)
        self._ages = torch.arange(_RECENT_EPISODES, device=device).flip(0)

    @property
    def running(self) -> Tensor:
        return self._totals[_RECENT_EPISODES:]

    def forget_finished(self) -> None:
        self._finished.zero_()

    @torch.no_grad()
    def step(self, rewards: Tensor, done: Tensor) -> tuple[Tensor, Tensor]:
        """The spread of the rewards; and of recent returns and lengths, then their number."""
        rewards, done = rewards.float().view(-1, 1), done.view(-1, 1)
        rewards = torch.where(rewards.abs() < LARGEST_REWARD, rewards, 0)
        self.running.add_(torch.constant_pad_nd(rewards, (0, 1), 1))
        self._finished[_RECENT_EPISODES:] = done[:, 0]
        # Of the finished ones, recent or new, the last move to the front: a search has a fixed
        # shape, where a mask's selection would have to be read.
        number = self._finished.cumsum(0)
        wanted = number[-1] - self._ages
        recent, real = self._totals[torch.searchsorted(number, wanted)], wanted[:, None] > 0
        self._totals[:_RECENT_EPISODES], self._finished[:_RECENT_EPISODES] = recent, real[:, 0]
        self.running.masked_fill_(done, 0)

        count, unreal = real.sum(0), ~real
        most = recent.masked_fill(unreal, -math.inf).amax(0)
        least = recent.masked_fill(unreal, math.inf).amin(0)
        mean = recent.masked_fill(unreal, 0).sum(0) / count
        episodes = torch.stack([most, least, mean], dim=1).flatten()
        return torch.stack(spread(rewards)), torch.cat([episodes, count])
