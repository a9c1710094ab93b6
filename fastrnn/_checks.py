"""Checks on arguments that the modules and the functions share."""

import torch
from torch import Tensor

from fastrnn._cells import CELLS


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"expected {name} to be a tensor, found {type(value).__name__}")


def unpack_state(cell: str, hx: object) -> list[Tensor]:
    """`hx` as `[h, c]` or `[h]`."""
    single = CELLS[cell].states == 1
    if single:
        if isinstance(hx, Tensor):
            return [hx]
    elif isinstance(hx, (tuple, list)) and len(hx) == 2:
        h, c = hx
        if isinstance(h, Tensor) and isinstance(c, Tensor):
            return [h, c]
    expected = "one tensor, h" if single else "a pair of tensors, (h, c)"
    found = type(hx).__name__
    if isinstance(hx, (tuple, list)):
        found += f" of ({', '.join(type(part).__name__ for part in hx)})"
    raise TypeError(f"expected the {CELLS[cell].module}'s hx to be {expected}, found {found}")


def as_mask(name: str, mask: Tensor, x: Tensor, batch_first: bool) -> Tensor:
    """`done` or `reset` as bools, shaped like `x` without its features. TorchScript compiles it."""
    if not isinstance(mask, Tensor):
        check_tensor(name, mask)
    if mask.shape != x.shape[:-1]:
        _check_last_axis(name, mask, x, batch_first)
        mask = mask.squeeze(-1)
    if mask.device != x.device:
        raise ValueError(
            f"expected {name} on the input's device, {x.device}, found it on {mask.device}"
        )
    if mask.dtype == torch.bool:
        return mask
    if mask.is_complex():
        raise ValueError(f"expected {name} to be bool, integer or floating, found {mask.dtype}")
    return mask.to(torch.bool)


def _check_last_axis(name: str, mask: Tensor, x: Tensor, batch_first: bool) -> None:
    expected, found = list(x.shape[:-1]), list(mask.shape)
    with_axis = expected + [1]  # noqa: RUF005, since TorchScript has no star
    if found != with_axis:
        axes = "[T]" if x.dim() == 2 else "[B, T]" if batch_first else "[T, B]"
        raise ValueError(
            f"expected {name} of shape {expected} or {with_axis}, found {found}: "
            f"a mask is {axes} here, the input's shape without its features"
        )
