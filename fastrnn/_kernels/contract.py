"""Defines what a backend is given, and what a backend with kernels provides.

T steps, B rows, I inputs, H hidden units, G gates.

A `Backend` offers `Route`s for a `Job`. The first that agrees with the reference prepares a
`Launcher`, which then serves every `Call` of that job, forward and backward.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from fastrnn._cells import cell_named

HALVES = (torch.float16, torch.bfloat16)
MANY_ROWS = 67  # for a small job that fills several blocks, the last of them ragged
# The GPU kernels and cuBLAS count these in an int, a tile at a time. Arrays may be larger.
MOST_POSITIONS = MOST_WEIGHTS = 2**31 - 64

Layout = list[tuple[tuple[int, ...], torch.dtype]]  # a shape and a dtype for each of some arrays


class Call(NamedTuple):
    """One layer in one direction.

    A state may have a first axis of length 1, a module's axis of layers. The final state and the
    state's gradients then have it too.

    Code that `torch.compile` traces slices `tuple(call)`: torch 2.7 fails on a named tuple's slice.
    """

    cell: str  # its name in `_cells.py`
    batch_first: bool  # x, the masks, the output and their gradients are [B, T, ...] instead
    x: Tensor  # [T, B, I]
    done: Tensor | None  # [T, B], bool: the state is zero after this step
    reset: Tensor | None  # [T, B], bool: the state is zero before this step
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

    @staticmethod
    def of(cell: str, steps: int, rows: int, inputs: int, hidden: int) -> "Sizes":
        return Sizes(steps, rows, inputs, hidden, cell_named(cell).gates)

    @property
    def weights(self) -> tuple[int, int, int, int]:
        """The numbers of elements in weight_ih, weight_hh, bias_ih and bias_hh."""
        gate_rows = self.gates * self.hidden
        return gate_rows * self.inputs, gate_rows * self.hidden, gate_rows, gate_rows


class Job(NamedTuple):
    """The facts of a call on which a route's code, launches and scratch memory may depend.

    The calls of one job differ in their addresses and alignment, in which masks they have, and in
    which gradients are given and wanted.
    """

    cell: str
    batch_first: bool
    sizes: Sizes
    device: torch.device
    dtype: torch.dtype
    precision: str  # the name of the dtype, or "tf32"
    gradients: bool  # forward saves for backward
    bias: bool  # at least one of the two is present


class Results(NamedTuple):
    """The results of a forward pass; or their gradients, with None for zeros."""

    out: Tensor | None  # [T, B, H]
    h: Tensor | None  # [B, H]
    c: Tensor | None  # [B, H], in an LSTM


class Gradients(NamedTuple):
    """The results of a backward pass, with None for those that nobody needs."""

    x: Tensor | None
    h: Tensor | None
    c: Tensor | None  # needed whenever h is, in an LSTM
    weights: Tensor | None  # flat, in the order of `Sizes.weights`


class Address(int):
    """A part of an array. The CPU's and CUDA's launchers take one for a state or a saved array."""

    data_ptr = int.__int__


class Launcher(Protocol):
    """Launches a route's kernels for one job, with every decision made in advance.

    It is given contiguous tensors that agree with the job, and fills every result. It allocates its
    scratch memory in each call and keeps no tensor, since threads, streams and graphs share it.
    Backward goes to the launcher that served forward, and so has its route and its precision.
    """

    def forward(self, call: Call, results: Results, saved: list[Tensor]) -> None:
        """Fills `results`, and `saved`, which is empty in a job without gradients."""

    def backward(
        self, call: Call, saved: list[Tensor], incoming: Results, grads: Gradients
    ) -> None:
        """Fills `grads`, leaving `saved` as it was."""


class Route(Protocol):
    """One way to run the time loop."""

    @property
    def name(self) -> str:
        """A plain word, unique within its backend. `backend="cuda/row"` allows only that route."""

    def check_job(self, job: Job) -> Job | None:
        """Returns a small job that reaches the same compiled code and launch settings.

        It keeps I and H. Before `job` first runs, this one is prepared on the route, whether or not
        the backend would offer it, and compared with the reference. Jobs with equal answers share
        that result. None says that no comparison is needed, as for code compiled ahead of time.
        """

    def prepare(self, job: Job) -> Launcher:
        """Compiles and loads what the job needs. Recent jobs keep their launchers."""


@runtime_checkable
class MeetingRoute(Route, Protocol):
    """A route whose blocks wait for each other within a launch."""

    @property
    def in_steps(self) -> Route:
        """The route that launches the same kernels a step at a time, and gives the same bits."""


class Backend(Protocol):
    """A module with kernels. Its jobs have sizes of at least 1, within the limits above."""

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Says why the backend cannot serve such tensors, or returns None if it can."""

    def routes_for(self, job: Job) -> Sequence[Route]:
        """Lists every route that can serve the job, the preferred first."""

    def saved_layout(self, job: Job) -> Layout:
        """Lays out what forward keeps for backward, on any route. T and B may be symbolic, or B 0.

        The last array is a bool `[T + 1, B]`, which forward fills as `boundaries.py` describes.
        Backward's `Call` has no masks, since the caller may have overwritten them.
        """


class KernelFailure(RuntimeError):
    """A kernel did not compile or launch."""


def dtype_refusal(dtype: torch.dtype) -> str | None:
    if dtype == torch.float32 or dtype in HALVES:
        return None
    return f"expected torch.float32, torch.float16 or torch.bfloat16, found {dtype}"


def addresses(*arrays: Tensor | None) -> list[int]:
    """Returns the arrays' addresses, with 0 for None, as `fastrnn._native` takes them."""
    found = []
    for array in arrays:  # a comprehension would cost a call
        found.append(0 if array is None else array.data_ptr())
    return found
