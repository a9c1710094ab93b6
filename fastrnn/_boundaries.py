"""Turns `done` and `reset` into the one mask that backends read. TorchScript compiles this too.

step         0     1     2
boundary  0  |  1  |  2  |  3       closed[t] = done[t - 1] or reset[t]
"""

import torch
from torch import Tensor

from fastrnn._checks import check_tensor


def closed_boundaries(
    x: Tensor, done: Tensor | None, reset: Tensor | None, batch_first: bool = False
) -> Tensor | None:
    """A bool `[T + 1, B]`, or None without a mask. `x` is batched, or `[T, I]` for one row."""
    closed: Tensor | None = None
    if done is not None:
        closed = _shifted("done", done, x, batch_first, 1)
    if reset is not None:
        starts = _shifted("reset", reset, x, batch_first, 0)
        closed = starts if closed is None else closed | starts
    return closed


def _shifted(name: str, mask: Tensor, x: Tensor, batch_first: bool, shift: int) -> Tensor:
    """Checks a mask, and puts its step t at boundary `t + shift`."""
    if not torch.jit.is_scripting():
        check_tensor(name, mask)
    if mask.shape != x.shape[:-1]:
        _check_last_axis(name, mask, x, batch_first)
        mask = mask.squeeze(-1)
    if mask.device != x.device:
        raise ValueError(
            f"expected {name} on the input's device, {x.device}, found it on {mask.device}"
        )
    if mask.dtype != torch.bool:
        if mask.is_complex():
            raise ValueError(f"expected {name} to be bool, integer or floating, found {mask.dtype}")
        mask = mask.to(torch.bool)

    if x.dim() == 2:
        mask = mask.unsqueeze(1)
    elif batch_first:
        mask = mask.t()
    if mask.size(1) == 0:  # which torch 2.5 cannot pad
        return mask.new_zeros([mask.size(0) + 1, 0])
    return torch.constant_pad_nd(mask, [0, 0, shift, 1 - shift])


def _check_last_axis(name: str, mask: Tensor, x: Tensor, batch_first: bool) -> None:
    expected, found = list(x.shape[:-1]), list(mask.shape)
    with_axis = expected + [1]  # noqa: RUF005, since TorchScript has no star
    if found != with_axis:
        axes = "[T]" if x.dim() == 2 else "[B, T]" if batch_first else "[T, B]"
        raise ValueError(
            f"expected {name} of shape {expected} or {with_axis}, found {found}: "
            f"a mask is {axes} here, the input's shape without its features"
        )
