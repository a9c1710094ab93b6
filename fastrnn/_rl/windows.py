"""Cuts a rollout into the sequences that models train on.

skrl's memory is `[steps, environments]`, flattened. With 5 steps and a length of 3, each
environment gives two windows; the short one repeats its last step, with a weight of 0:

    step     0 1 2   3 4 4
    weight   1 1 1   1 1 0
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Minibatch(NamedTuple):
    positions: Tensor  # [rows], into the flat memory, sequence after sequence
    weight: Tensor | None  # [rows, 1], summing to 1; None where no window is padded

    def mean(self, values: Tensor) -> Tensor:
        """The mean of `[rows]` or `[rows, N]` over real transitions."""
        if self.weight is None:
            return values.float().mean()
        values = values.reshape(len(self.weight), -1)
        return (values * self.weight).sum() / values.shape[1]

    def without_padding(self, values: Tensor) -> Tensor:
        """`[rows, N]`, with 0 in the rows that mean nothing."""
        return values if self.weight is None else torch.where(self.weight > 0, values, 0)


class Windows:
    def __init__(self, steps: int, environments: int, length: int, device: torch.device) -> None:
        step = torch.arange(-(-steps // length) * length, device=device).view(-1, 1, length)
        environment = torch.arange(environments, device=device).view(1, -1, 1)
        self._index = (step.clamp(max=steps - 1) * environments + environment).flatten(0, 1)
        real = (step < steps).expand(-1, environments, -1).flatten(0, 1).float()
        self._real = real if steps % length else None

    def shuffled(self, count: int) -> tuple[Tensor, ...]:
        """Every window's number once, in `count` parts; in fewer if there are fewer windows."""
        order = torch.randperm(len(self._index), device=self._index.device)
        return order.tensor_split(min(count, len(order)))

    def minibatch(self, chosen: Tensor) -> Minibatch:
        positions = self._index.index_select(0, chosen).view(-1)
        if self._real is None:
            return Minibatch(positions, None)
        real = self._real.index_select(0, chosen).view(-1, 1)
        return Minibatch(positions, real / real.sum())
