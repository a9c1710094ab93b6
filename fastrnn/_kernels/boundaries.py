"""Merges `done` and `reset` into one mask, for the paths in plain torch and for TorchScript.

step         0     1     2
boundary  0  |  1  |  2  |  3       closed[t] = done[t - 1] or reset[t]
"""

import torch
from torch import Tensor


def closed_boundaries(
    done: Tensor | None, reset: Tensor | None, batch_first: bool
) -> Tensor | None:
    """Returns a bool `[T + 1, B]`, or None without a mask."""
    closed: Tensor | None = None
    if done is not None:
        closed = _shifted(done, batch_first, 1)
    if reset is not None:
        starts = _shifted(reset, batch_first, 0)
        closed = starts if closed is None else closed | starts
    return closed


def mirrored(
    x: Tensor, done: Tensor | None, reset: Tensor | None, batch_first: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Reverses `x`, `done` and `reset` in time, which makes an episode's start its end."""
    axis = 1 if batch_first else 0
    ends = None if reset is None else reset.flip(axis)
    return x.flip(axis), ends, None if done is None else done.flip(axis)


def _shifted(mask: Tensor, batch_first: bool, shift: int) -> Tensor:
    """Puts a mask's step t at boundary `t + shift`."""
    if batch_first:
        mask = mask.t()
    if mask.size(1) == 0:  # which torch 2.5 cannot pad
        return mask.new_zeros([mask.size(0) + 1, 0])
    return torch.constant_pad_nd(mask, [0, 0, shift, 1 - shift])
