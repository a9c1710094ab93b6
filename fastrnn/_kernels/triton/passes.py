"""Launches a route's time loop and the kernels around it. Launches depend on shapes alone.

Forward is the packing, the input's product, then the time loop. Backward is the time loop, then the
products for the input's and the weights' gradients.

In place of an array that a kernel will not touch, it gets another array of the same dtype. Rollouts
and training thus run the same compiled code, and round alike. An unaligned array is copied, because
Triton would compile new code for it, which the check at first use has not seen.
"""

import torch
from torch import Tensor

from fastrnn._cells import CELLS
from fastrnn._kernels import gpu
from fastrnn._kernels.contract import Call, Gradients, Job, Results
from fastrnn._kernels.triton import packing, plan
from fastrnn._kernels.triton.plan import Loop
from fastrnn._kernels.triton.products import Products


class TritonLauncher:
    def __init__(self, job: Job, forward: Loop, backward: dict[bool, Loop], streams: bool) -> None:
        """Takes the loops, with backward's keyed by whether the state's gradient is needed."""
        self._forward, self._backward, self._streams = forward, backward, streams
        self._packer, self._products = packing.Packer(job), Products(job)
        self._saves_weights = packing.is_saved(job)
        steps, rows, _, hidden, gates = job.sizes
        self._cell = cell = CELLS[job.cell]
        self._slots, self._gates = [(steps * rows, each * hidden) for each in (cell.slots, gates)]
        self._boundaries, self._operands = (steps + 1, rows), (2, rows, plan.padded(hidden))
        self._sizes = plan.run_time_sizes(job)
        self._constants = (
            cell.name, gates, cell.slots, cell.states, cell.carries,
            hidden, plan.padded(hidden), job.precision == "tf32",
        )  # fmt: skip

    def forward(self, call: Call, results: Results, saved: list[Tensor]) -> None:
        call = _as_checked(call)
        x, (out, h_n, c_n) = call.x, results
        if saved:
            slots, saved_h, saved_c = saved[0], saved[1], saved[0 if call.c is None else 2]
            closed = saved[-1].view(torch.uint8)
        else:
            slots = saved_c = x.new_empty(self._slots, dtype=torch.float32)
            saved_h, closed = _either(out, x), x.new_empty(self._boundaries, dtype=torch.uint8)
        packed = saved[-3:-1] if saved and self._saves_weights else self._packer.new_weights(call)
        w_ih, w_hh = packed
        operands = x.new_empty(self._operands) if self._streams else None
        arguments = (
            slots, _either(call.bias_hh, w_hh), int(call.bias_hh is not None),
            call.h, _either(call.c, call.h), out, h_n, _either(c_n, call.h),
            saved_h, saved_c, int(bool(saved)), w_hh, closed, *self._sizes,
            *(() if operands is None else (operands,)),
        )  # fmt: skip
        gpu.ensure_context(x)
        with torch.cuda.device_of(x):
            self._packer.forward(call, packed, operands, closed)
            self._products.of_input(x, w_ih, call.bias_ih, slots)
            self._launch(self._forward, call, arguments)

    def backward(
        self, call: Call, saved: list[Tensor], incoming: Results, grads: Gradients
    ) -> None:
        call, saved = _as_checked(call), gpu.aligned(saved)
        closed = saved[-1].view(torch.uint8)
        # The gradients of the input's products and of the hidden state's.
        from_x = call.x.new_empty(self._gates)
        from_h = torch.empty_like(from_x) if self._cell.splits_products else from_x
        # Where nobody needs them, the gradients of h and c go to the same scratch.
        grad_h = torch.empty_like(call.h) if grads.h is None else grads.h
        arguments = (
            saved[0], saved[self._cell.states],
            *(_either(grad, grad_h) for grad in gpu.aligned(incoming)),
            *(int(grad is not None) for grad in incoming),
            from_x, from_h, grad_h, _either(grads.c, grad_h),
        )  # fmt: skip
        gpu.ensure_context(call.x)
        with torch.cuda.device_of(call.x):
            w_ih, w_hh = (
                saved[-3:-1] if self._saves_weights else self._packer.backward(call, closed)
            )
            loop = self._backward[grads.h is not None]
            self._launch(loop, call, (*arguments, w_hh, closed, *self._sizes))
            if grads.x is not None:
                self._products.input_gradient(from_x, w_ih, grads.x)
            if grads.weights is not None:
                self._products.weight_gradients(call.x, saved[1], from_x, from_h, grads.weights)

    def _launch(self, loop: Loop, call: Call, arguments: tuple[object, ...]) -> None:
        if self._streams:  # the carries
            arguments += (torch.empty_like(call.h, dtype=torch.float32),)
        launch = loop.kernel[loop.grid]
        for span in loop.spans:
            launch(*arguments, *span, *self._constants, **loop.settings)


def _as_checked(call: Call) -> Call:
    """Gives a call the form that was checked: aligned, and with `bias_ih` if it has `bias_hh`."""
    if call.bias_ih is None and call.bias_hh is not None:
        call = call._replace(bias_ih=torch.zeros_like(call.bias_hh))
    x, *rest = gpu.aligned((call.x, *call[5:]))
    return Call(call.cell, call.batch_first, x, call.done, call.reset, *rest)


def _either(tensor: Tensor | None, stand_in: Tensor) -> Tensor:
    return stand_in if tensor is None else tensor
