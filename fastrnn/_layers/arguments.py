"""Checks a call's arguments, and gives them one form: a batch, a list of states, and bool masks.

TorchScript compiles the functions from `batched` on.
"""

from typing import Any

import torch
from torch import Tensor


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"expected {name} to be a tensor, found {type(value).__name__}")


def unpack_state(layer: str, count: int, hx: object) -> list[Tensor]:
    """Returns `hx` as a list of `count` tensors. `layer` names the layer in the error."""
    parts: list[Any] = list(hx) if count > 1 and isinstance(hx, (tuple, list)) else [hx]
    are_tensors = len(parts) == count
    for part in parts:  # `all` would cost a call for each
        are_tensors &= isinstance(part, Tensor)
    if are_tensors:
        return parts
    expected = {1: "one tensor, h", 2: "a pair of tensors, (h, c)"}.get(count, f"{count} tensors")
    found = type(hx).__name__
    if isinstance(hx, (tuple, list)):
        found += f" of ({', '.join(type(part).__name__ for part in hx)})"
    raise TypeError(f"expected the {layer}'s hx to be {expected}, found {found}")


def batched(
    layer: str,
    x: Tensor,
    state: list[Tensor] | None,
    done: Tensor | None,
    reset: Tensor | None,
    batch_first: bool,
) -> tuple[Tensor, list[Tensor] | None, Tensor | None, Tensor | None]:
    """Checks the arguments' axes, in torch's words, and makes an unbatched call a batch of one."""
    axes, row_axis = x.dim(), 0 if batch_first else 1
    if axes != 3 and axes != 2:
        found = f"{axes}D tensor" if layer == "RNN" else f"{axes}D"
        raise ValueError(f"{layer}: Expected input to be 2D or 3D, got {found} instead")
    done = None if done is None else as_mask("done", done, x, batch_first)
    reset = None if reset is None else as_mask("reset", reset, x, batch_first)
    if state is not None and (state[0].dim() != axes or state[-1].dim() != axes):
        kind = "batched" if axes == 3 else "unbatched"
        names, found = "hx", f"{state[0].dim()}-D tensor"
        if len(state) == 2:
            names, found = "hx and cx", f"({state[0].dim()}-D, {state[1].dim()}-D) tensors"
        raise RuntimeError(
            f"For {kind} {axes}-D input, {names} should also be {axes}-D but got {found}"
        )
    if axes == 3:
        return x, state, done, reset
    return (
        x.unsqueeze(row_axis),
        None if state is None else [part.unsqueeze(1) for part in state],
        None if done is None else done.unsqueeze(row_axis),
        None if reset is None else reset.unsqueeze(row_axis),
    )


def unbatched(out: Tensor, state: list[Tensor], batch_first: bool) -> tuple[Tensor, list[Tensor]]:
    """Removes from the results the axis that `batched` added."""
    return out.squeeze(0 if batch_first else 1), [part.squeeze(1) for part in state]


def as_mask(name: str, mask: Tensor, x: Tensor, batch_first: bool) -> Tensor:
    """Returns `done` or `reset` as bools, shaped like `x` without its features."""
    if not isinstance(mask, Tensor):
        check_tensor(name, mask)
    if mask.shape != x.shape[:-1]:
        expected, found = list(x.shape[:-1]), list(mask.shape)
        with_axis = expected + [1]  # noqa: RUF005, since TorchScript has no star
        if found != with_axis:
            axes = "[T]" if x.dim() == 2 else "[B, T]" if batch_first else "[T, B]"
            raise ValueError(
                f"expected {name} of shape {expected} or {with_axis}, found {found}: "
                f"a mask is {axes} here, the input's shape without its features"
            )
        mask = mask.squeeze(-1)
    if mask.device != x.device:
        raise ValueError(
            f"expected {name} on the input's device, {x.device}, found it on {mask.device}"
        )
    if mask.is_complex():
        raise ValueError(f"expected {name} to be bool, integer or floating, found {mask.dtype}")
    return mask if mask.dtype == torch.bool else mask.to(torch.bool)
