"""Checks every tensor, allocates the results, and launches: the only way into a kernel."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fastrnn._kernels.contract import (
    Call,
    Gradients,
    Job,
    KernelFailure,
    Launcher,
    Layout,
    Results,
    Route,
)
from fastrnn._ops import shapes
from fastrnn._ops.shapes import Expected

# The words of the driver, NVRTC, Triton and torch's CPU allocator, and cuBLAS's status 3.
_OUT_OF_MEMORY = re.compile(
    r"out.of.memory|can't allocate memory|alloc_failed|cublasCreate|cublas.* status 3\b",
    re.IGNORECASE,
)


class Candidate(NamedTuple):
    """A route, and a job that it can serve."""

    backend: str
    route: Route
    job: Job
    plan: Callable[[Job, Any], Any]  # makes a `Plan` or a `ScanPlan`, of a job and its launcher

    @property
    def name(self) -> str:
        """The route's full name, such as "cuda/row", which as a `backend` forces the route."""
        return f"{self.backend}/{self.route.name}"

    def prepare(self) -> Any:
        try:
            launcher = self.route.prepare(self.job)
        except Exception as error:
            fail(error)
        return self.plan(self.job, launcher)


class Plan:
    """Serves the calls of one job. Without a launcher it only checks and allocates."""

    def __init__(self, job: Job, saved: Layout, launcher: Launcher | None) -> None:
        self.job, self.launcher = job, launcher
        self.saved = saved if job.gradients else []
        self.stacks: dict[int, Any] = {}  # the `StackPlan`s that begin with this one, by layers
        sizes, dtype = job.sizes, job.dtype
        # Both tables are keyed by whether the state has an axis of layers.
        self.inputs: dict[bool, list[Expected]] = {}
        self._incoming: dict[bool, list[Expected]] = {}
        self._out = (*shapes.positions(sizes, job.batch_first), sizes.hidden)
        for layer_axis in (False, True):
            _, _, _, h, c, *_ = self.inputs[layer_axis] = shapes.of_inputs(
                job.cell, job.batch_first, sizes, dtype, layer_axis, sizes.hidden
            )
            self._incoming[layer_axis] = [
                Expected("grad_out", self._out, dtype),
                Expected("grad_h", h.shape, dtype),
                Expected("grad_c", c.shape, dtype),
                *(Expected("a saved tensor", *array, required=True) for array in self.saved),
            ]

    def forward(self, call: Call) -> tuple[Results, list[Tensor]]:
        """Returns the results, and the arrays that backward needs."""
        if not shapes.check(call[2:], self.inputs[call.h.dim() == 3], self.job.device):
            call = Call(*call[:2], *contiguous(call[2:]))
        x, c = call.x, call.c
        # torch reads sizes faster one by one than as a tuple.
        out, h_n = x.new_empty(*self._out), torch.empty_like(call.h)
        results = Results(out, h_n, None if c is None else torch.empty_like(c))
        saved = []
        for shape, dtype in self.saved:
            saved.append(x.new_empty(*shape, dtype=dtype))
        if self.launcher is not None:
            try:
                self.launcher.forward(call, results, saved)
            except Exception as error:
                fail(error)
        return results, saved

    def backward(
        self, call: Call, saved: list[Tensor], incoming: Results, needs: tuple[bool, bool, bool]
    ) -> Gradients:
        """Returns the gradients that `needs` asks for: of x, of the state, and of the weights."""
        job, layer_axis = self.job, call.h.dim() == 3
        if not shapes.check(call[2:], self.inputs[layer_axis], job.device):
            call = Call(*call[:2], *contiguous(call[2:]))
        if not shapes.check((*incoming, *saved), self._incoming[layer_axis], job.device):
            incoming, saved = Results(*contiguous(incoming)), contiguous(saved)
        need_x, need_state, need_weights = needs
        x, c = call.x, call.c
        grads = Gradients(
            torch.empty_like(x) if need_x else None,
            torch.empty_like(call.h) if need_state else None,
            torch.empty_like(c) if need_state and c is not None else None,
            x.new_empty(sum(job.sizes.weights)) if need_weights else None,
        )
        if self.launcher is not None:
            try:
                self.launcher.backward(call, saved, incoming, grads)
            except Exception as error:
                fail(error)
        elif grads.weights is not None:
            grads.weights.zero_()  # the sum over no rows
        return grads


def contiguous(tensors: Iterable[Tensor | None]) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def fail(error: Exception) -> NoReturn:
    """Raises an out-of-memory error if memory ran out, and otherwise a `KernelFailure`."""
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        raise error
    if _OUT_OF_MEMORY.search(str(error)):
        raise torch.OutOfMemoryError(f"fastrnn ran out of memory: {error}") from error
    raise KernelFailure(f"a kernel failed with {type(error).__name__}: {error}") from error
