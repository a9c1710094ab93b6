"""SAC's windows over skrl's ring of transitions, with each network's state where one starts.

Steps are counted from the first ever recorded, and window w starts at step w * L. It is sampled
with the step after it, the successor of its last, and only while the ring holds all of those:

    step     0 1 2 | 3 4 5 | 6 7        with L = 3
    window   0 0 0   0
                     1 1 1   1
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Sample(NamedTuple):
    positions: Tensor  # [windows, steps], into the flat memory
    states: dict[str, list[Tensor]]  # by role, each [layers, windows, H]


class Replay:
    def __init__(self, memory: Any, length: int, states: dict[str, list[Tensor]]) -> None:
        """`states` are those of the first step, by role."""
        self.memory, self.length, self.recorded = memory, length, 0
        self._capacity = memory.memory_size // length + 2  # a part of a window at either end
        self._starts = {
            role: [s.new_zeros(self._capacity, *s.transpose(0, 1).shape) for s in parts]
            for role, parts in states.items()
        }

    def has_states(self, role: str) -> bool:
        return bool(self._starts[role])

    def keep_start(self, role: str, states: list[Tensor]) -> None:
        """For the window that the next step starts. Each is `[environments, layers, H]`."""
        for ring, state in zip(self._starts[role], states, strict=True):
            ring[self.recorded // self.length % self._capacity] = state

    def available(self) -> range:
        oldest = max(self.recorded - self.memory.memory_size, 0)
        return range(-(-oldest // self.length), (self.recorded - 1) // self.length)

    def draw(self, batches: int, count: int) -> Tensor:
        """`[batches, count]` windows, with replacement, at the same cost for any memory.

        Environment e's window w has the number `w * environments + e`.
        """
        windows, rows = self.available(), self.memory.num_envs
        bounds = windows.start * rows, windows.stop * rows
        return torch.randint(*bounds, (batches, count), device=self.memory.device)

    def just_finished(self) -> Tensor:
        """The number of every environment's last window."""
        rows = self.memory.num_envs
        stop = self.recorded // self.length * rows
        return torch.arange(stop - rows, stop, device=self.memory.device)

    def windows(self, numbers: Tensor, steps: int) -> Sample:
        """The first `steps` of each: L, or L + 1 with the step after it."""
        rows = self.memory.num_envs
        first = numbers.add(numbers // rows, alpha=(self.length - 1) * rows)
        later = torch.arange(0, steps * rows, rows, device=numbers.device)
        positions = (first[:, None] + later) % (self.memory.memory_size * rows)
        slot = numbers % (self._capacity * rows)
        states = {
            role: [ring.flatten(0, 1).index_select(0, slot).transpose(0, 1) for ring in rings]
            for role, rings in self._starts.items()
        }
        return Sample(positions, states)
