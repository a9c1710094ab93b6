"""The log of a run's episodes, and the learning curve that is drawn from it."""

import collections
import contextlib
import csv
import io
import itertools
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from fastrnn._files import write_whole
from fastrnn._rl.returns import LARGEST_REWARD

_COLUMNS = ("transitions", "return", "length")  # of an episode; the first says when it ended
_RECENT_EPISODES = 100
_STEPS_A_READ = 64  # of rewards from the device, which the host has to wait for


class EpisodeLog:
    """Appends each episode that ends to a CSV file. A reward that training leaves out counts 0."""

    def __init__(self, path: Path, num_envs: int) -> None:
        self._path, self._totals = path, np.zeros((num_envs, 2))  # each return and length so far
        self._unread: dict[int, Tensor] = {}  # by transitions: the rewards, and what ended
        self.recent = collections.deque[float](maxlen=_RECENT_EPISODES)
        self.unsaved: list[float] = []  # the returns since the last checkpoint

    def add(self, transitions: int, rewards: Tensor, done: Tensor) -> None:
        self._unread[transitions] = torch.cat([rewards, done], dim=1)
        if len(self._unread) == _STEPS_A_READ:
            self.write()

    def write(self) -> None:
        unread, self._unread = self._unread, {}
        steps = torch.stack([*unread.values()]).cpu().numpy() if unread else ()
        with self._path.open("a", newline="") as file:
            rows = csv.writer(file)
            if not file.tell():
                rows.writerow(_COLUMNS)
            for transitions, step in zip(unread, steps, strict=True):
                rewards, done = step[:, 0], step[:, 1] != 0
                self._totals[:, 0] += np.where(abs(rewards) < LARGEST_REWARD, rewards, 0)
                self._totals[:, 1] += 1
                for total, length in self._totals[done].tolist():
                    rows.writerow([transitions, f"{total:.7g}", int(length)])
                    self.recent.append(total)
                    self.unsaved.append(total)
                self._totals[done] = 0


def curve(log: Path, points: int = 50) -> list[tuple[int, float]]:
    """The mean return of the episodes that ended in each stretch of transitions."""
    episodes = []
    with log.open(newline="") as file:
        for row in csv.reader(file):
            with contextlib.suppress(ValueError, IndexError):  # the header, or a line cut short
                episodes.append((int(row[0]), float(row[1])))
    episodes.sort()
    stretches = itertools.groupby(episodes, lambda e: (e[0] - 1) * points // episodes[-1][0])
    groups = [list(group) for _, group in stretches]
    return [(group[-1][0], sum(total for _, total in group) / len(group)) for group in groups]


def plot(log: Path, title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*np.reshape(curve(log), (-1, 2)).T, marker=".")
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="transitions", ylabel="mean return while exploring")
    axes.grid(alpha=0.3)
    figure.savefig(image := io.BytesIO(), dpi=120)
    write_whole(path, image.getvalue())
