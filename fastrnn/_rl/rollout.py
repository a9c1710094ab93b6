"""Cuts a rollout of `[steps, num_envs]` transitions into the sequences that models train on.

With 5 steps and a length of 3, each environment gives two sequences. The short one repeats its last
step, with a weight of 0:

    step     0 1 2   3 4 4
    weight   1 1 1   1 1 0
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Minibatch(NamedTuple):
    """Some sequences of a rollout, one after another, with a row for each transition."""

    positions: Tensor  # [rows], into the flattened rollout
    columns: dict[str, Tensor]  # each [rows, ...]
    weight: Tensor | None  # [rows, 1], summing to 1; None where no sequence is padded

    def mean(self, values: Tensor) -> Tensor:
        """Averages `[rows]` or `[rows, N]` over the real transitions."""
        if self.weight is None:
            return values.float().mean()
        values = values.reshape(len(self.weight), -1)
        return (values * self.weight).sum() / values.shape[1]

    def without_padding(self, values: Tensor) -> Tensor:
        """Puts 0 in the padding's rows of `[rows, N]`."""
        return values if self.weight is None else torch.where(self.weight > 0, values, 0)


class Rollout:
    def __init__(self, steps: int, num_envs: int, length: int, device: torch.device) -> None:
        step = torch.arange(-(-steps // length) * length, device=device).view(-1, 1, length)
        environment = torch.arange(num_envs, device=device).view(1, -1, 1)
        self._index = (step.clamp(max=steps - 1) * num_envs + environment).flatten(0, 1)
        real = (step < steps).expand(-1, num_envs, -1).flatten(0, 1).float()
        self._real = real if steps % length else None
        self.columns: dict[str, Tensor] = {}  # each [sequences, length, ...], at a fixed address

    def lay_out(self, name: str, values: Tensor) -> None:
        """Copies `[steps, num_envs, ...]` into a column that keeps each sequence contiguous."""
        if name not in self.columns:
            self.columns[name] = values.new_empty(*self._index.shape, *values.shape[2:])
        column = self.columns[name].flatten(0, 1)
        torch.index_select(values.flatten(0, 1), 0, self._index.view(-1), out=column)

    def shuffled(self, count: int) -> tuple[Tensor, ...]:
        """Shuffles the sequences' indices into `count` parts, or fewer if there are too few."""
        order = torch.randperm(len(self._index), device=self._index.device)
        return order.tensor_split(min(count, len(order)))

    def minibatch(self, chosen: Tensor) -> Minibatch:
        positions = self._index.index_select(0, chosen).view(-1)
        columns = {
            name: x.index_select(0, chosen).flatten(0, 1) for name, x in self.columns.items()
        }
        if self._real is None:
            return Minibatch(positions, columns, None)
        real = self._real.index_select(0, chosen).view(-1, 1)
        return Minibatch(positions, columns, real / real.sum())
