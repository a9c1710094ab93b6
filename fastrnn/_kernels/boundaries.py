"""`done` and `reset` as one mask, for the paths in plain torch. TorchScript compiles this too.

step         0     1     2
boundary  0  |  1  |  2  |  3       closed[t] = done[t - 1] or reset[t]
"""

import torch
from torch import Tensor


def closed_boundaries(
    done: Tensor | None, reset: Tensor | None, batch_first: bool
) -> Tensor | None:
    """A bool `[T + 1, B]`, or None without a mask."""
    closed: Tensor | None = None
    if done is not None:
        closed = _shifted(done, batch_first, 1)
    if reset is not None:
        starts = _shifted(reset, batch_first, 0)
        closed = starts if closed is None else closed | starts
    return closed


def _shifted(mask: Tensor, batch_first: bool, shift: int) -> Tensor:
    """Puts a mask's step t at boundary `t + shift`."""
    if batch_first:
        mask = mask.t()
    if mask.size(1) == 0:  # which torch 2.5 cannot pad
        return mask.new_zeros([mask.size(0) + 1, 0])
    return torch.constant_pad_nd(mask, [0, 0, shift, 1 - shift])
