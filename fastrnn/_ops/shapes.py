"""Describes a call as a job, and checks that its tensors agree with that job."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn._cells import CELLS, cell_named
from fastrnn._kernels import gpu
from fastrnn._kernels.contract import MOST_POSITIONS, MOST_WEIGHTS, Call, Job, Sizes


class Expected(NamedTuple):
    """The shape and dtype that one tensor must have."""

    name: str
    shape: tuple[int, ...] | None  # None if it must be absent
    dtype: torch.dtype
    required: bool = False


def describe(call: Call) -> Job:
    """Returns the job of a call with no projection, under torch's grad mode and precision."""
    x, cell = call.x, call.cell
    steps, rows, inputs = x.shape
    if call.batch_first:
        steps, rows = rows, steps
    record = CELLS[cell] if cell in CELLS else cell_named(cell)  # spares the eager path a call
    sizes = Sizes(steps, rows, inputs, call.weight_hh.shape[-1], record.gates)
    device, dtype = x.device, x.dtype
    bias = call.bias_ih is not None or call.bias_hh is not None
    precision = gpu.precision(device, dtype)
    return Job(cell, call.batch_first, sizes, device, dtype, precision, needs_gradients(call), bias)


def needs_gradients(call: Call) -> bool:
    if torch.is_grad_enabled():
        tensors: Any = tuple(call)[2:]
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def measure(call: Call) -> Sizes:
    """Returns the sizes of a call, and checks that all its tensors agree with them."""
    x = call.x
    steps, rows, inputs = x.shape
    if call.batch_first:
        steps, rows = rows, steps
    _, width = call.weight_hh.shape
    hidden = width if call.weight_hr is None else call.weight_hr.shape[1]
    if steps == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")  # as torch
    if inputs == 0 or hidden == 0:
        raise ValueError(f"expected I and H of at least 1, found I={inputs} and H={hidden}")
    if not x.is_floating_point():
        raise ValueError(f"expected a floating-point input, found {x.dtype}")
    sizes = Sizes(steps, rows, inputs, hidden, cell_named(call.cell).gates)
    expected = of_inputs(call.cell, call.batch_first, sizes, x.dtype, call.h.dim() == 3, width)
    tensors: Any = tuple(call)[2:]
    check(tensors, expected, x.device)
    return sizes


def positions(sizes: Sizes, batch_first: bool) -> tuple[int, int]:
    """Returns the shape of x without its features."""
    return (sizes.rows, sizes.steps) if batch_first else (sizes.steps, sizes.rows)


def of_inputs(
    cell: str, batch_first: bool, sizes: Sizes, dtype: torch.dtype, layer_axis: bool, width: int
) -> list[Expected]:
    """Describes the tensors of a `Call`. `width` is h's, which a projection makes less than H."""
    _, rows, inputs, hidden, gates = sizes
    leading = positions(sizes, batch_first)
    states = (1, rows) if layer_axis else (rows,)
    has_c = CELLS[cell].states == 2
    return [
        Expected("the input", (*leading, inputs), dtype, True),
        Expected("done", leading, torch.bool),
        Expected("reset", leading, torch.bool),
        Expected("the state h", (*states, width), dtype, True),
        Expected("the state c", (*states, hidden) if has_c else None, dtype, has_c),
        Expected("weight_ih", (gates * hidden, inputs), dtype, True),
        Expected("weight_hh", (gates * hidden, width), dtype, True),
        Expected("bias_ih", (gates * hidden,), dtype),
        Expected("bias_hh", (gates * hidden,), dtype),
        Expected("weight_hr", (width, hidden), dtype),
    ]


def check(
    tensors: Sequence[Tensor | None], expected: Sequence[Expected], device: torch.device
) -> bool:
    """Raises unless each tensor is as expected. Returns whether all are contiguous."""
    contiguous = True
    for tensor, (name, shape, dtype, required) in zip(tensors, expected, strict=True):
        if tensor is None:
            if required:
                raise ValueError(f"expected {name} to be a tensor, found None")
        elif tensor.shape != shape:
            wanted = "to be None" if shape is None else f"of shape {list(shape)}"
            raise ValueError(f"expected {name} {wanted}, found {list(tensor.shape)}")
        elif tensor.dtype != dtype:
            found = tensor.dtype
            raise ValueError(f"expected {name} in {dtype}, to go with the input, found {found}")
        elif tensor.device != device:
            raise ValueError(
                f"expected {name} on the input's device, {device}, found it on {tensor.device}"
            )
        elif not tensor.is_contiguous():
            contiguous = False
    return contiguous


def check_limits(sizes: Sizes) -> None:
    """Refuses sizes past the limits, which all kernels share so that a model moves between them."""
    steps, rows, inputs, hidden, gates = sizes
    if steps * rows > MOST_POSITIONS:
        raise ValueError(
            f"expected T * B of at most {MOST_POSITIONS}, found {steps * rows}: split the batch, "
            "or chain shorter calls through the state"
        )
    if (weights := gates * hidden * (inputs + hidden + 2)) > MOST_WEIGHTS:
        raise ValueError(
            f"expected at most {MOST_WEIGHTS} weights in a layer, found {weights}: "
            "backend='reference' has no limit"
        )
