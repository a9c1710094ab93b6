"""skrl's statistics, under skrl's tags: gathered on the device, and read when someone looks."""

import itertools
import math
from collections import defaultdict
from typing import Any

import torch
from skrl.agents.torch import Agent
from torch import Tensor

from fastrnn._rl.graphs import Graphs
from fastrnn._rl.graphs.conditions import Conditions

Tags = tuple[str, ...]

_RECENT_EPISODES = 100  # as in skrl
_ROWS_IN_A_BLOCK = 128  # a tensor of its own takes 512 bytes on a GPU, however short


def spread_tags(*names: str) -> Tags:
    return tuple(f"{name} ({kind})" for name in names for kind in ("max", "min", "mean"))


def spread(values: Tensor) -> list[Tensor]:
    least, most = values.aminmax()
    return [most, least, values.mean()]


_STEP_TAGS = spread_tags("Reward / Instantaneous reward")
_EPISODE_TAGS = spread_tags("Reward / Total reward", "Episode / Total timesteps")


class Statistics(Agent):
    _graphs: Graphs
    _episodes: "_Episodes | None" = None

    @property
    def tracking_data(self) -> dict[str, list[float]]:
        """skrl looks when it writes to TensorBoard, and when it picks the best checkpoint."""
        self._read_ledgers()
        return self._tracked

    @tracking_data.setter
    def tracking_data(self, tracked: dict[str, list[float]]) -> None:
        self._tracked = tracked
        self._ledgers = defaultdict[Tags, _Ledger](_Ledger)

    def track_data(self, tag: str, value: float) -> None:
        self._tracked[tag].append(value)

    def write_tracking_data(self, *args: Any, **kwargs: Any) -> None:
        super().write_tracking_data(*args, **kwargs)
        if self._episodes:
            self._episodes.forget_finished()

    def _track(self, tags: Tags, values: Tensor) -> None:
        """Keeps `values`, one for each tag. A further one, if it is 0, says to tell none."""
        self._ledgers[tags].append(values)
        if getattr(self.track_data, "__func__", None) is not Statistics.track_data:
            # Whoever has overridden it expects to hear at once.
            for tag, column in self._ledgers.pop(tags).read(tags).items():
                for value in column:
                    self.track_data(tag, value)

    def _track_step(self, rewards: Tensor, done: Tensor) -> None:
        if self.write_interval > 0:
            if self._episodes is None or self._episodes.rows != len(rewards):
                self._episodes = _Episodes(len(rewards), rewards.device)
            step, episodes = self._graphs.run(
                "keeping statistics", Conditions, _Episodes.step, self._episodes, rewards, done
            )
            self._track(_STEP_TAGS, step)
            self._track(_EPISODE_TAGS, episodes)

    def _abandon_episodes(self) -> None:
        if self._episodes:
            self._episodes.running.zero_()

    def _read_ledgers(self) -> None:
        for tags, ledger in self._ledgers.items():
            for tag, column in ledger.read(tags).items():
                self._tracked[tag] += column
        self._ledgers.clear()


class _Ledger:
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


class _Episodes:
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
        """The values of `_STEP_TAGS`; and of `_EPISODE_TAGS`, then the number of episodes."""
        rewards, done = rewards.float().view(-1, 1), done.view(-1, 1)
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
