"""Checks a scan's tensors, allocates its results, and launches: the only way into its kernels."""

from typing import Any

import torch
from torch import Tensor

from fastrnn._kernels.contract import HALVES, Job
from fastrnn._kernels.scan.contract import SCANS, Saved, ScanCall, ScanLauncher
from fastrnn._ops import shapes
from fastrnn._ops.launch import contiguous, fail
from fastrnn._ops.shapes import Expected


class ScanPlan:
    """Serves the calls of one job. Without a launcher it only checks and allocates."""

    def __init__(self, job: Job, launcher: ScanLauncher | None = None) -> None:
        self.job, self._launcher, self._kind = job, launcher, SCANS[job.cell]
        steps, rows, _, width, _ = job.sizes
        leading, dtype = shapes.positions(job.sizes, job.batch_first), job.dtype
        wide = torch.float32 if dtype in HALVES else dtype
        sequence, state, self._boundaries = (*leading, width), (rows, width), (steps + 1, rows)
        kind, sums = self._kind, self._kind.coefficients * width
        a = (width,) if kind.fixed else (sums, width) if kind.projects else (*leading, sums)
        self._states = (1 + kind.coefficients, *sequence) if kind.projects else sequence
        self.inputs = [
            Expected("a", a, wide if kind.fixed else dtype, required=True),
            Expected("b", sequence, dtype, required=True),
            Expected("the state", state, wide, required=True),
            Expected("done", leading, torch.bool),
            Expected("reset", leading, torch.bool),
        ]
        self._incoming = [
            Expected("the saved states", self._states, wide if kind.gated else dtype, True),
            Expected("the saved boundaries", self._boundaries, torch.bool, required=True),
            Expected("grad_out", sequence, dtype, required=True),
            Expected("grad_h", state, wide),
        ]

    def checked(self, call: ScanCall) -> ScanCall:
        """Raises unless the call agrees with the job. Returns it with contiguous tensors."""
        tensors: Any = tuple(call)[2:]
        if shapes.check(tensors, self.inputs, self.job.device):
            return call
        return ScanCall(call.kind, call.batch_first, *contiguous(tensors))

    def forward(self, call: ScanCall) -> tuple[Tensor, Tensor, Saved]:
        """Returns the output, the final state, and the arrays that backward needs."""
        call = self.checked(call)
        out, h_n, saved = _like(call.b), _like(call.h), Saved(None, None)
        if self.job.gradients:
            states = call.h.new_empty(self._states) if self._kind.gated else out
            saved = Saved(states, out.new_empty(self._boundaries, dtype=torch.bool))
        if self._launcher is not None:
            try:
                self._launcher.forward(call, saved, out, h_n)
            except Exception as error:
                fail(error)
        return out, h_n, saved

    def backward(
        self, call: ScanCall, saved: Saved, grad_out: Tensor, grad_h: Tensor | None
    ) -> list[Tensor]:
        """Returns the gradients of `a`, `b` and `h`."""
        call, rest = self.checked(call), [*saved, grad_out, grad_h]
        shapes.check(rest, self._incoming, self.job.device)
        states, closed, grad_out, grad_h = contiguous(rest)
        fixed = self._kind.fixed
        grads = [_like(call.h if fixed else call.a), _like(call.b), _like(call.h)]
        if self._launcher is not None:
            try:
                self._launcher.backward(call, Saved(states, closed), grad_out, grad_h, *grads)
            except Exception as error:
                fail(error)
        else:
            grads[0].zero_()  # the sum over no rows
        return [grads[0].sum(0), *grads[1:]] if fixed else grads


def _like(tensor: Tensor) -> Tensor:
    """Allocates with plain strides, whatever stride an axis of length 1 has in `tensor`."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)
