"""The CUDA kernels of `csrc/cuda`. Each pass is one call, whose time loop runs in C++."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fastrnn import _native
from fastrnn._backends import gpu
from fastrnn._backends.contract import (
    MANY_ROWS,
    Call,
    Gradients,
    Job,
    Results,
    Route,
    Sizes,
    addresses,
)
from fastrnn._backends.cuda import card, programs

saved_layout = gpu.saved_layout


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    found = card.find(device)
    return found if isinstance(found, str) else gpu.dtype_refusal(dtype)


def routes(job: Job) -> list[Route]:
    return [_Route(programs.configure(job.cell, job.precision, job.sizes).route)]


class _Route(NamedTuple):
    name: str

    def check_job(self, job: Job) -> Job:
        """Kernels depend on neither B nor the layout."""
        sizes = job.sizes._replace(steps=min(job.sizes.steps, 2) * 2 - 1, rows=MANY_ROWS)
        return job._replace(sizes=sizes, batch_first=False)

    def prepare(self, job: Job) -> "_Launcher":
        return _Launcher(job)


class _Launcher:
    def __init__(self, job: Job) -> None:
        self.job, self.card = job, cast(card.Card, card.find(job.device))
        configuration = programs.configure(job.cell, job.precision, job.sizes)
        self.route, self.program = configuration.route, programs.load(self.card, configuration)

    def forward(self, call: Call, results: Results, saved: list[Tensor]) -> None:
        forward(_Launch(self, call), call, self.job.sizes, results, saved)

    def backward(
        self, call: Call, saved: list[Tensor], incoming: Results, grads: Gradients
    ) -> None:
        backward(_Launch(self, call), call, self.job.sizes, saved, incoming, grads)


def forward(
    launch: "_Launch", call: Call, sizes: Sizes, results: Results, saved: list[Tensor]
) -> None:
    persistent, library = launch.route == "persistent", launch.route == "library"
    if persistent and not saved:
        saved = [gpu.new_slots(call, sizes)]
    from_x = launch.floats(sizes.steps * sizes.gates, needed=library)
    carries = launch.floats(1, needed=not persistent and sizes.steps > 1)
    rounded = None
    if library and launch.precision == "tf32":
        operands = (call.h, call.x, call.weight_ih, call.weight_hh)
        room = sum(operand.numel() + 3 for operand in operands)  # 3 more, to align each
        rounded = call.x.new_empty(room)
    arrays = (from_x, rounded, call.bias_ih, call.bias_hh, call.h, call.c, *results)
    launch.enqueue(_native.cuda_forward, library, saved, carries, arrays)


def backward(
    launch: "_Launch",
    call: Call,
    sizes: Sizes,
    saved: list[Tensor],
    incoming: Results,
    grads: Gradients,
) -> None:
    transposed = None if launch.route == "library" else call.weight_hh.T.contiguous()
    from_x, from_h = gpu.new_gate_gradients(call, sizes)
    sums = grads.weights
    if sums is not None and sums.dtype != torch.float32:
        sums = torch.empty_like(sums, dtype=torch.float32)
    width, shares = sizes.gates * sizes.hidden, None
    if sums is not None and launch.route == "persistent":
        shares = sums.new_empty((sizes.rows + 1) // 2, 2 * width)
    arrays = (transposed, *incoming, from_x, from_h, *grads[:3], sums, shares)
    carries = launch.floats(1, needed=launch.route != "persistent")
    if saved[0].data_ptr() % 16:  # the kernels read four slots at once
        saved = [saved[0].clone(), *saved[1:]]
    launch.enqueue(_native.cuda_backward, True, saved, carries, arrays)
    if sums is None or grads.weights is None:
        return
    if shares is None:
        _sum_biases(from_x, from_h, *sums.split_with_sizes(sizes.weights)[2:])
    else:
        torch.sum(shares, dim=0, out=sums[-2 * width :])
    if sums is not grads.weights:
        grads.weights.copy_(sums)


def _sum_biases(from_x: Tensor, from_h: Tensor, bias_ih: Tensor, bias_hh: Tensor) -> None:
    torch.sum(from_x, dim=0, dtype=torch.float32, out=bias_ih)
    if from_h is from_x:
        bias_hh.copy_(bias_ih)
    else:
        torch.sum(from_h, dim=0, dtype=torch.float32, out=bias_hh)


class _Launch:
    """The program for one pass, and the arguments that both passes give it."""

    def __init__(self, launcher: _Launcher, call: Call) -> None:
        self.call, self.sizes, self.precision = call, launcher.job.sizes, launcher.job.precision
        self.card, self.route, self.program = launcher.card, launcher.route, launcher.program

    def floats(self, count: int, needed: bool) -> Tensor | None:
        """Scratch memory for so many arrays of `[B, H]`."""
        size = count * self.sizes.rows * self.sizes.hidden
        return self.call.x.new_empty(size, dtype=torch.float32) if needed else None

    def enqueue(
        self,
        native: Callable[..., None],
        uses_blas: bool,
        saved: list[Tensor],
        carries: Tensor | None,
        rest: tuple[Tensor | None, ...],
    ) -> None:
        call, sizes = self.call, self.sizes
        products = self.floats(sizes.gates, needed=self.route == "library")
        inputs = (call.x, gpu.closed(call), call.weight_ih, call.weight_hh)
        native(
            self.program,
            self.card.stream(),
            self.card.blas() if uses_blas else 0,
            *sizes[:4],
            *gpu.strides(call, sizes),
            *addresses(*inputs, *[*saved, None, None, None][:3], carries, products, *rest),
        )
