"""Keeps the final observations of truncated episodes, and splices them into sampled windows.

A final observation becomes one more step of its episode. That step is never trained on, but it
gives the truncated step a successor, which every network sees with the state from before the reset:

    stored    a0 a1 b0 b1 b2          a1 is truncated, and b2 is the lookahead
    spliced   a0 a1 A  b0 b1 b2       A is the final observation of episode a
    trained   1  1  0  1  1  0
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastrnn._rl.flags import Flags


class Spliced(NamedTuple):
    """Windows with their final observations inserted. Each field is `[windows, steps]`."""

    positions: Tensor  # into the flat ring; a final observation repeats its step's position
    is_final: Tensor
    has_final: Tensor  # the truncated steps, and their final observations
    trained: Tensor


class FinalObservations:
    """Holds a final observation for each slot of a ring of `[size, num_envs]` transitions."""

    @torch.inference_mode(False)
    def __init__(self, like: dict[str, Tensor]) -> None:
        """Allocates one table like each of the ring's observation tensors in `like`."""
        self.tables = {name: torch.empty_like(x) for name, x in like.items()}
        first = next(iter(like.values()))
        self.present = torch.zeros(first.shape[:2], dtype=torch.bool, device=first.device)
        self._spare, self._crowded = 1, Flags((), first.device)

    def tensors(self) -> list[Tensor]:
        return [self.present, *self.tables.values()]

    def add(self, index: int, finals: dict[str, Tensor], present: Tensor) -> None:
        self.present[index].copy_(present.flatten())
        for name, table in self.tables.items():
            table[index].copy_(finals[name])

    def spare_steps(self, length: int) -> int:
        """Returns how many steps to add to each window. It doubles after one lacks room."""
        if self._crowded.peek():
            self._spare, self._crowded = 2 * self._spare, Flags((), self.present.device)
        return min(self._spare, length - 1)

    def splice(self, positions: Tensor, burn_in: int, spare: int) -> Spliced:
        """Lengthens the windows by `spare` steps. A step that still finds no room is left out."""
        windows, steps = positions.shape
        present = self.present.flatten()[positions]
        present[:, :burn_in].fill_(False)
        present[:, -1].fill_(False)
        slots = torch.arange(steps + spare, device=positions.device).repeat(windows, 1)
        starts = slots[:, :steps] + present.cumsum(1) - present.long()  # each stored step's slot
        self._crowded.set((starts[:, -2] >= steps + spare - 1).any())
        source = torch.searchsorted(starts, slots, right=True) - 1
        has_final = present.gather(1, source)
        is_final = has_final & (slots > starts.gather(1, source))
        trained = ~is_final & (source < steps - 1)
        return Spliced(positions.gather(1, source), is_final, has_final, trained)
