"""The Triton backend, for float32, float16 and bfloat16 on an NVIDIA GPU.

Forward is the input's product, then the time loop. Backward is the time loop, then the products
for the input's and the weights' gradients. Launches depend on shapes alone, never on the mask.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn._backends import gpu
from fastrnn._backends.contract import MANY_ROWS, Call, Gradients, Job, Results, Route, Sizes
from fastrnn._backends.triton import plan, products, toolchain
from fastrnn._backends.triton.kernels import resident, streamed
from fastrnn._backends.triton.kernels.numerics import INTERPRETED

saved_layout = gpu.saved_layout


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    reason = None if INTERPRETED and device.type == "cpu" else toolchain.refusal(device)
    return reason or gpu.dtype_refusal(dtype)


def routes(job: Job) -> list[Route]:
    return [_Loops()]


class _Loops:
    name = "loops"

    def check_job(self, job: Job) -> Job:
        """I and H are compiled in. The plan asks only whether T is 1, and whether B is small."""
        steps, rows = job.sizes[:2]
        rows = plan.FEW_ROWS - 1 if rows <= plan.FEW_ROWS else MANY_ROWS
        return job._replace(sizes=job.sizes._replace(steps=1 if steps == 1 else 3, rows=rows))

    def prepare(self, job: Job) -> "_Launcher":
        return _Launcher(job.sizes, job.precision == "tf32")


class _Launcher(NamedTuple):
    sizes: Sizes
    tf32: bool

    def forward(self, call: Call, results: Results, saved: list[Tensor]) -> None:
        forward(call, self.sizes, self.tf32, results, saved)

    def backward(
        self, call: Call, saved: list[Tensor], incoming: Results, grads: Gradients
    ) -> None:
        backward(call, self.sizes, self.tf32, saved, incoming, grads)


def forward(call: Call, sizes: Sizes, tf32: bool, results: Results, saved: list[Tensor]) -> None:
    x, (out, h_n, c_n) = call.x, results
    # An array that a kernel will not touch is stood in for by another of its dtype, so that
    # rollouts and training run the same compiled code, and round alike.
    if saved:
        slots, saved_h, saved_c = saved[0], saved[1], saved[0 if call.c is None else 2]
    else:
        slots = gpu.new_slots(call, sizes)
        saved_h, saved_c = _either(out, x), slots
    bias = x.new_zeros(sizes.gates * sizes.hidden) if call.bias_hh is None else call.bias_hh
    arguments = (slots, bias, call.h, _either(call.c, call.h), out, h_n, _either(c_n, call.h))
    with torch.cuda.device_of(x):
        products.project(sizes, x, call.weight_ih.T, call.bias_ih, slots, tf32)
        _run_loop(
            (resident.resident_forward, streamed.streamed_forward),
            (*arguments, saved_h, saved_c, int(bool(saved))),
            call, sizes, tf32, range(sizes.steps),
        )  # fmt: skip


def backward(
    call: Call, sizes: Sizes, tf32: bool, saved: list[Tensor], incoming: Results, grads: Gradients
) -> None:
    x = call.x
    grad_from_x, grad_from_h = gpu.new_gate_gradients(call, sizes)
    grad_h = torch.empty_like(call.h) if grads.h is None else grads.h
    # Where nobody needs them, the gradients of h and c go to the same scratch.
    arguments = (
        saved[0], saved[-1],
        *(_either(grad, grad_h) for grad in incoming),
        *(int(grad is not None) for grad in incoming),
        grad_from_x, grad_from_h, grad_h, _either(grads.c, grad_h),
    )  # fmt: skip
    last_boundary = 1 if grads.h is None else 0
    with torch.cuda.device_of(x):
        _run_loop(
            (resident.resident_backward, streamed.streamed_backward),
            arguments, call, sizes, tf32, range(sizes.steps, last_boundary - 1, -1),
        )  # fmt: skip
        if grads.x is not None:
            products.project(sizes, grad_from_x, call.weight_ih, None, grads.x, tf32)
        if grads.weights is not None:
            products.weight_gradients(
                call, sizes, saved[1], grad_from_x, grad_from_h, grads.weights, tf32
            )


def _run_loop(
    kernels: tuple[Any, Any],
    arguments: Iterable[object],
    call: Call,
    sizes: Sizes,
    tf32: bool,
    order: range,
) -> None:
    """Launches the resident or the streamed one of `kernels`; the latter visits `order`."""
    steps, rows = sizes.steps, sizes.rows
    loop = plan.loop(sizes, call.x, tf32, backward=order.step < 0)
    closed = gpu.closed(call)
    if closed is None:
        closed = call.x.new_zeros((steps + 1, rows), dtype=torch.bool)
    strides = gpu.strides(call, sizes)
    arguments = (*arguments, call.weight_hh, closed.view(torch.uint8), steps, rows, *strides)
    constants = (call.cell, sizes.hidden, sizes.gates, tf32)
    grid = (-(-rows // loop.settings["BLOCK_ROWS"]), loop.unit_programs)
    if loop.resident:
        kernels[0][grid](*arguments, *constants, **loop.settings)
        return
    carries = torch.empty_like(call.h, dtype=torch.float32)
    whole = (min(order[0], order[-1]), max(order[0], order[-1]) + 1)
    for span in [whole] if loop.unit_programs == 1 else [(at, at + 1) for at in order]:
        kernels[1][grid](*arguments, carries, *span, *constants, **loop.settings)


def _either(tensor: Tensor | None, stand_in: Tensor) -> Tensor:
    return stand_in if tensor is None else tensor
