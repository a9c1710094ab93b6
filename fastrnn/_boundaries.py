"""Turns `done` and `reset` into the one mask that backends read.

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
    if done is None and reset is None:
        return None
    if x.dim() == 2:
        steps, rows = x.shape[0], 1
    else:
        steps, rows = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]

    padded = None
    for name, mask, ends in (("done", done, (1, 0)), ("reset", reset, (0, 1))):
        if mask is None:
            continue
        _check_mask(name, mask, x, batch_first)
        if rows:  # torch 2.5 cannot pad an empty tensor
            mask = mask.reshape(rows, steps).T if batch_first else mask.reshape(steps, rows)
            one = torch.constant_pad_nd(mask.bool(), (0, 0, *ends))
            padded = one if padded is None else padded | one
    return padded


def _check_mask(name: str, mask: Tensor, x: Tensor, batch_first: bool) -> None:
    check_tensor(name, mask)
    expected = x.shape[:-1]
    if mask.shape != expected and mask.shape != (*expected, 1):
        axes = "[T]" if x.dim() == 2 else "[B, T]" if batch_first else "[T, B]"
        raise ValueError(
            f"expected {name} of shape {list(expected)} or {[*expected, 1]}, found "
            f"{list(mask.shape)}: a mask is {axes} here, the input's shape without its features"
        )
    if mask.is_complex():
        raise ValueError(f"expected {name} to be bool, integer or floating, found {mask.dtype}")
    if mask.device != x.device:
        raise ValueError(
            f"expected {name} on the input's device, {x.device}, found it on {mask.device}"
        )
