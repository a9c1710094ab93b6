"""A workload's tensors, an arm's call on them, and its error against the reference."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from fastrnn._bench.arms import Arm, ours
from fastrnn._bench.workloads import SCAN_LAYERS, Workload
from fastrnn._ops.verify import worst_error

# The largest relative error of an arm that is timed.
PRECISIONS = {"tf32": 5e-3, "float32": 1e-4, "bfloat16": 5e-2}


class Case:
    """The layer and the inputs that every arm of a workload is given.

    They are drawn on the CPU, since a graph capture that fails leaves a GPU's generator unusable.
    """

    def __init__(self, workload: Workload, device: str, precision: str) -> None:
        self.workload, self.device, self.precision = workload, device, precision
        rows, steps, inputs, hidden, layers = workload[1:6]
        self.dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        torch.manual_seed(0)
        if kind := SCAN_LAYERS.get(workload.cell):
            layer: Any = kind(inputs, hidden, layers, backend="reference")
            states, width, self.smooth = 1, layer.state_sizes[0], True
        else:
            layer = workload.record.build(torch.nn, inputs, hidden, layers)
            states, width, self.smooth = workload.record.states, hidden, workload.record.smooth
        self.layer = layer.to(self.dtype)
        self.layer.train(workload.backward)  # or cuDNN would save for a backward that never comes
        self.x = torch.randn(steps, rows, inputs).to(self.dtype)
        self.state = torch.randn(states, layers, rows, width).tanh().to(self.dtype)
        self.grad = torch.randn(steps, rows, hidden).to(self.dtype)
        self.done = torch.rand(steps, rows) < workload.done
        self._expected: dict[bool, list[Tensor]] = {}

    def expected(self, resets: bool) -> list[Tensor]:
        """Returns the reference's output and gradients, in float64."""
        resets = resets and bool(self.done[:-1].any())  # the last step's changes no output
        if resets not in self._expected:
            reference = ours("reference")._replace(resets=resets)
            self._expected[resets] = ArmCall(self, reference, torch.float64)()
        return self._expected[resets]


class ArmCall:
    """One arm on one case. A call returns the output, then the input's and weights' gradients."""

    def __init__(self, case: Case, arm: Arm, dtype: torch.dtype | None = None) -> None:
        self.case, self.arm, self.backward = case, arm, case.workload.backward
        dtype = dtype or case.dtype
        if dtype == torch.bfloat16 and not arm.backend:
            dtype = torch.float16  # which cuDNN has its fast kernels for
        place = functools.partial(Tensor.to, device=case.device, dtype=dtype, copy=True)
        self.layer = copy.deepcopy(case.layer).to(case.device, dtype)
        self.x = place(case.x).requires_grad_(self.backward)
        self.state, self.grad = place(case.state).unbind(), place(case.grad)
        self.leaves = [self.x, *self.layer.parameters()]
        self.forward = arm.prepare(self.layer, (case.done & arm.resets).to(case.device))

    def __call__(self) -> list[Tensor]:
        with torch.set_grad_enabled(self.backward):
            out = self.forward(self.x, self.state)
        if not self.backward:
            return [out]
        return [out.detach(), *torch.autograd.grad(out, self.leaves, self.grad)]

    def error(self, results: list[Tensor]) -> float:
        """Returns the worst relative error among the results, or NaN.

        A ReLU's gradients are left out: a sum that rounds across zero changes them in any arm.
        """
        count = len(results) if self.case.smooth else 1
        return worst_error(results[:count], self.case.expected(self.arm.resets)[:count])

    def check(self, error: float) -> None:
        if not error <= (limit := PRECISIONS[self.case.precision]):
            raise ValueError(f"it differs from the reference by {error:.1e}, over {limit:.0e}")
