"""Statistics that stay on the device until they are read."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fastrnn._rl.returns import LARGEST_REWARD

Tags = tuple[str, ...]

_RECENT_EPISODES = 100  # as in skrl
_ROWS_IN_A_BLOCK = 128  # a tensor of its own takes 512 bytes on a GPU, however short


def spread_tags(*names: str) -> Tags:
    return tuple(f"{name} ({kind})" for name in names for kind in ("max", "min", "mean"))


def spread(values: Tensor) -> list[Tensor]:
    """Returns the largest, the smallest and the mean."""
    least, most = values.aminmax()
    return [most, least, values.mean()]


class DeviceLog:
    """Keeps rows of numbers on the device, each under its tags."""

    def __init__(self) -> None:
        self._tables: dict[Tags, tuple[list[Tensor], list[Tensor]]] = {}  # blocks, and later rows

    def append(self, tags: Tags, row: Tensor) -> None:
        """Adds a row with one number for each tag. If it has one more, 0 there drops the row."""
        blocks, rows = self._tables.setdefault(tags, ([], []))
        if len(rows) == _ROWS_IN_A_BLOCK:
            blocks.append(torch.stack(rows))
            rows.clear()
        rows.append(row)

    def read(self) -> Iterator[tuple[str, list[float]]]:
        """Yields each tag with its values, and empties the log.

        It converts whole columns, because a list for each row would trigger the garbage collector.
        """
        tables, self._tables = self._tables, {}
        for tags, (blocks, rows) in tables.items():
            columns = torch.cat([*blocks, torch.stack(rows)]).T.tolist()
            if len(columns) > len(tags):
                columns = [list(itertools.compress(column, columns[-1])) for column in columns]
            yield from (pair for pair in zip(tags, columns, strict=False) if pair[1])


class EpisodeStatistics:
    """Keeps the return and length of each running episode, and of the latest to finish."""

    @torch.inference_mode(False)
    def __init__(self, num_envs: int, device: torch.device) -> None:
        self.num_envs = num_envs
        self._totals = torch.zeros(_RECENT_EPISODES + num_envs, 2, device=device)
        self._finished = torch.zeros(_RECENT_EPISODES + num_envs, dtype=torch.bool, device=device)
        self._ages = torch.arange(_RECENT_EPISODES, device=device).flip(0)

    @property
    def running(self) -> Tensor:
        return self._totals[_RECENT_EPISODES:]

    def forget_finished(self) -> None:
        self._finished.zero_()

    @torch.no_grad()
    def step(self, rewards: Tensor, done: Tensor) -> tuple[Tensor, Tensor]:
        """Adds one step, and returns two rows of statistics.

        The first has the max, min and mean of the rewards. The second has those of the recent
        episodes' returns, then of their lengths, and then the number of those episodes.
        """
        rewards, done = rewards.float().view(-1, 1), done.view(-1, 1)
        rewards = torch.where(rewards.abs() < LARGEST_REWARD, rewards, 0)
        self.running.add_(torch.constant_pad_nd(rewards, (0, 1), 1))
        self._finished[_RECENT_EPISODES:] = done[:, 0]
        # Move the latest finished episodes to the front. A search keeps the shapes fixed, while
        # indexing by a mask would read from the device.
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
