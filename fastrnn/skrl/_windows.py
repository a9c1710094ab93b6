"""Cuts a rollout into the sequences that models train on.

skrl's memory is `[steps, environments]`, flattened. With 5 steps and a length of 3, each
environment gives two windows; the short one repeats its last step, with a weight of 0:

    step     0 1 2   3 4 4
    weight   1 1 1   1 1 0
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Minibatch(NamedTuple):
    positions: Tensor  # [rows], into the flat memory, sequence after sequence
    weight: Tensor  # [rows, 1], summing to 1

    def mean(self, values: Tensor) -> Tensor:
        """The mean of `[rows]` or `[rows, N]` over real transitions."""
        values = values.reshape(len(self.weight), -1)
        return (values * self.weight).sum() / values.shape[1]


class Windows:
    def __init__(self, steps: int, environments: int, length: int, device: torch.device) -> None:
        step = torch.arange(-(-steps // length) * length, device=device).view(-1, 1, length)
        environment = torch.arange(environments, device=device).view(1, -1, 1)
        self._index = (step.clamp(max=steps - 1) * environments + environment).flatten(0, 1)
        self._real = (step < steps).expand(-1, environments, -1).flatten(0, 1).float()

    def shuffled(self, count: int) -> Iterator[Minibatch]:
        """Every window once, whole, in `count` minibatches; in fewer if there are fewer windows."""
        order = torch.randperm(len(self._index), device=self._index.device)
        for chosen in order.tensor_split(min(count, len(order))):
            real = self._real[chosen].view(-1, 1)
            yield Minibatch(self._index[chosen].view(-1), real / real.sum())
