"""What every backend is given, and what a backend with kernels of its own provides.

T steps, B rows, I inputs, H hidden units, G gates.
"""

from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

GATES = {"lstm": 4, "gru": 3}
HALVES = (torch.float16, torch.bfloat16)
# Of T and B, launch settings may ask only whether T is 1, and whether B is at most this. So a small
# trial can stand for a large call.
FEW_ROWS = 32
MANY_ROWS = 67  # in a trial: several blocks, the last of them ragged
# The GPU kernels and cuBLAS count these in an int, a tile at a time. Arrays may be larger.
MOST_POSITIONS = MOST_WEIGHTS = 2**31 - 64

_Function = TypeVar("_Function")


class Call(NamedTuple):
    """One layer in one direction."""

    cell: str
    batch_first: bool  # x, the output and their gradients are [B, T, ...] instead
    x: Tensor  # [T, B, I]
    closed: Tensor | None  # [T + 1, B], bool; None where no boundary is closed
    h: Tensor  # [B, H]
    c: Tensor | None  # [B, H], in an LSTM
    weight_ih: Tensor  # [G * H, I]
    weight_hh: Tensor  # [G * H, H]
    bias_ih: Tensor | None  # [G * H]
    bias_hh: Tensor | None  # [G * H]
    weight_hr: Tensor | None = None  # [P, H], an LSTM's projection; h is then [B, P]


class Sizes(NamedTuple):
    steps: int
    rows: int
    inputs: int
    hidden: int
    gates: int

    @property
    def weights(self) -> tuple[int, int, int, int]:
        """The numbers of elements in weight_ih, weight_hh, bias_ih and bias_hh."""
        gate_rows = self.gates * self.hidden
        return gate_rows * self.inputs, gate_rows * self.hidden, gate_rows, gate_rows


class Results(NamedTuple):
    """What a forward pass gives; or the gradients of the same, with None for zeros."""

    out: Tensor | None  # [T, B, H]
    h: Tensor | None  # [B, H]
    c: Tensor | None  # [B, H], in an LSTM


class Gradients(NamedTuple):
    """What a backward pass gives, with None for what nobody needs."""

    x: Tensor | None
    h: Tensor | None
    c: Tensor | None  # needed whenever h is, in an LSTM
    weights: Tensor | None  # flat, in the order of `Sizes.weights`


class Kernels(Protocol):
    """A fast backend. It gets checked, contiguous tensors with B > 0, and fills every result."""

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why it cannot serve such tensors, or None if it can."""

    def saved_layout(self, call: Call, sizes: Sizes) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shapes and dtypes of what forward keeps for backward."""

    def forward(self, call: Call, sizes: Sizes, results: Results, saved: list[Tensor]) -> None:
        """Fills `results`, and `saved`, which is empty in a call without gradients."""

    def backward(
        self, call: Call, sizes: Sizes, saved: list[Tensor], incoming: Results, grads: Gradients
    ) -> None:
        """Fills `grads`, leaving `saved` as it was."""


class GpuKernels(Kernels, Protocol):
    """A fast backend that is compiled on the user's machine, and tried there before its use."""

    def smallest_alike(self, rows: int, inputs: int, hidden: int) -> tuple[int, int, int]:
        """The B, I and H of a trial that runs the same compiled code with the same settings."""


class KernelFailure(RuntimeError):
    """A kernel did not compile or launch."""


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def measure(call: Call) -> Sizes:
    """The sizes of a call, once all its tensors are shown to agree with them."""
    x, gates = call.x, GATES[call.cell]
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
    if (call.c is None) != (call.cell == "gru"):
        raise ValueError(f"expected a state c with an LSTM alone, found a {call.cell} otherwise")

    dtype, device = x.dtype, x.device
    expect("weight_hh", call.weight_hh, (gates * hidden, width), dtype, device)
    expect("weight_ih", call.weight_ih, (gates * hidden, inputs), dtype, device)
    expect("bias_ih", call.bias_ih, (gates * hidden,), dtype, device)
    expect("bias_hh", call.bias_hh, (gates * hidden,), dtype, device)
    expect("weight_hr", call.weight_hr, (width, hidden), dtype, device)
    expect("the state h", call.h, (rows, width), dtype, device)
    expect("the state c", call.c, (rows, hidden), dtype, device)
    expect("the boundary mask", call.closed, (steps + 1, rows), torch.bool, device)
    return Sizes(steps, rows, inputs, hidden, gates)


def check_limits(sizes: Sizes) -> None:
    """The same for all kernels, so that what runs on one device runs on another."""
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


def addresses(*arrays: Tensor | None) -> list[int]:
    """As `fastrnn._native` takes arrays."""
    return [0 if array is None else array.data_ptr() for array in arrays]


def expect(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    if tensor is None:
        return
    if tensor.shape != shape:
        raise ValueError(f"expected {name} of shape {list(shape)}, found {list(tensor.shape)}")
    if tensor.dtype != dtype:
        raise ValueError(f"expected {name} in {dtype}, to go with the input, found {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(
            f"expected {name} on the input's device, {device}, found it on {tensor.device}"
        )
