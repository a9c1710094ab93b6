"""One arm's call on one workload, ready to be timed."""

import torch
from torch import Tensor

from benchmarks.arms import ARMS
from benchmarks.workloads import Workload

# How far an arm may be from fastrnn, which the tests hold to float64.
PRECISIONS = {"tf32": 5e-3, "float32": 1e-4, "bfloat16": 5e-2}


class Call:
    """Gives the output, then the gradients of the input and the weights. All arms draw alike."""

    def __init__(self, workload: Workload, arm: str, device: str, precision: str) -> None:
        self.workload, self.arm, self.device, self.precision = workload, arm, device, precision
        cell, rows, steps, inputs, hidden, layers = workload[:6]
        dtype = torch.float32
        if precision == "bfloat16":  # cuDNN's fast kernels are for float16
            dtype = torch.bfloat16 if arm.startswith("fastrnn") else torch.float16

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, device=device).to(dtype)

        torch.manual_seed(0)
        self.layer = getattr(torch.nn, cell)(inputs, hidden, layers, device=device).to(dtype)
        self.x = draw(steps, rows, inputs).requires_grad_(workload.backward)
        self.state = draw(1 + (cell == "LSTM"), layers, rows, hidden).tanh().unbind()
        self.grad = draw(steps, rows, hidden)
        self.leaves = [self.x, *self.layer.parameters()]
        self.forward = ARMS[arm](self.layer, torch.rand(steps, rows, device=device) < workload.done)

    def __call__(self) -> list[Tensor]:
        with torch.set_grad_enabled(self.workload.backward):
            out = self.forward(self.x, self.state)
        if not self.workload.backward:
            return [out]
        return [out.detach(), *torch.autograd.grad(out, self.leaves, self.grad)]

    def check(self, found: list[Tensor]) -> None:
        """Raises unless `found` is what fastrnn gives: with no resets, if the arm has none."""
        workload = self.workload._replace(done=0) if self.arm == "plain" else self.workload
        expected = Call(workload, "fastrnn", self.device, self.precision)()
        for ours, theirs in zip(expected, found, strict=True):
            error, size = (theirs.float() - ours.float()).norm(), ours.float().norm()
            if not error <= PRECISIONS[self.precision] * size:
                raise ValueError(f"{self.arm} differs from fastrnn by {error / size:.1e}")
