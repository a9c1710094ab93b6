"""Checks, allocates and launches for a stack of layers, as `launch.py` does for one layer.

A view or an allocation costs the host as much as a launch. So all layers share one array for each
state and one for what they save, and a layer's launcher is given the address of its part.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrnn._kernels import gpu
from fastrnn._kernels.contract import Address, Call, Gradients, Results
from fastrnn._ops import shapes
from fastrnn._ops.choice import Choice
from fastrnn._ops.launch import contiguous, fail
from fastrnn._ops.shapes import Expected

FIRST_WEIGHT = 5  # among a stack's tensors: x, done, reset, h, c, and four weights for each layer
_SAVED_ALIGNMENT = 256  # bytes; as torch's own arrays have


class StackPlan:
    """Serves the calls of one stack, given each layer's choice of a route."""

    def __init__(self, choices: list[Choice]) -> None:
        self.choices, first, layers = choices, choices[0].plan, len(choices)
        self.job = first.job
        self.plans: list[Any] = [each.plan for each in choices]
        sizes, dtype = first.job.sizes, first.job.dtype
        self._out = (*shapes.positions(sizes, first.job.batch_first), sizes.hidden)
        self._state_bytes = sizes.rows * sizes.hidden * dtype.itemsize
        self._saved_at: list[list[int]] = []
        self._saved_bytes = 0
        for plan in self.plans:
            self._saved_at.append([])
            for shape, saved_dtype in plan.saved:
                self._saved_at[-1].append(self._saved_bytes)
                size = math.prod(shape) * saved_dtype.itemsize
                self._saved_bytes += gpu.ceil_div(size, _SAVED_ALIGNMENT) * _SAVED_ALIGNMENT

        x, done, reset, *state = first.inputs[True][:FIRST_WEIGHT]
        stacked = layers, sizes.rows, sizes.hidden
        h, c = (part._replace(shape=part.shape and stacked) for part in state)
        weights = [each for plan in self.plans for each in plan.inputs[True][FIRST_WEIGHT:-1]]
        self._inputs = [x, done, reset, h, c, *weights]
        self._incoming = [
            Expected("grad_out", self._out, dtype),
            Expected("grad_h", h.shape, dtype),
            Expected("grad_c", c.shape, dtype),
            Expected("a saved tensor", (self._saved_bytes,), torch.uint8, required=True),
            *[Expected("a saved tensor", self._out, dtype, required=True)] * (layers - 1),
        ]

    def forward(self, tensors: Sequence[Any]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Returns the output, the final state, and the arrays that backward needs.

        Those are one array of bytes, and the inputs of the upper layers.
        """
        job = self.job
        if not shapes.check(tensors, self._inputs, job.device):
            tensors = contiguous(tensors)
        x, done, reset, h, c = tensors[:FIRST_WEIGHT]
        h = h.clone() if h.data_ptr() % 16 else h  # a launcher cannot copy an address to align it
        h_n, c_n = torch.empty_like(h), None if c is None else torch.empty_like(c)
        kept = [x.new_empty(self._saved_bytes, dtype=torch.uint8)] if job.gradients else []
        for index, plan in enumerate(self.plans):
            own_h, own_c, *final = self._parts(index, h, c, h_n, c_n)
            weights = tensors[FIRST_WEIGHT + 4 * index : FIRST_WEIGHT + 4 * index + 4]
            call = Call(job.cell, job.batch_first, x, done, reset, own_h, own_c, *weights)
            saved = self._saved_parts(index, kept[0]) if kept else []
            if kept and index:
                kept.append(x)
            x = x.new_empty(*self._out)
            try:
                plan.launcher.forward(call, Results(x, *final), saved)
            except Exception as error:
                fail(error)
        return x, [h_n] if c_n is None else [h_n, c_n], kept

    def backward(
        self, tensors: Sequence[Any], kept: Sequence[Any], incoming: Results, needs: Sequence[bool]
    ) -> tuple[Results, list[Tensor | None]]:
        """Returns the gradients of x, h and c, and the flat gradient of each layer's weights.

        `needs` has a flag for each of `tensors`.
        """
        job = self.job
        if not shapes.check(tensors, self._inputs, job.device):
            tensors = contiguous(tensors)
        if not shapes.check((*incoming, *kept), self._incoming, job.device):
            incoming, kept = Results(*contiguous(incoming)), contiguous(kept)
        (grad, grad_h_n, grad_c_n), (x, _, _, h, c) = incoming, tensors[:FIRST_WEIGHT]
        saved = kept[0].clone() if kept[0].data_ptr() % 16 else kept[0]  # a hook may have moved it
        grad_h = torch.empty_like(h) if needs[3] or needs[4] else None
        grad_c = None if grad_h is None or c is None else torch.empty_like(c)
        of_weights: list[Tensor | None] = [None] * len(self.plans)
        for index in range(len(self.plans) - 1, -1, -1):
            plan, first, own_x = (
                self.plans[index],
                FIRST_WEIGHT + 4 * index,
                kept[index] if index else x,
            )
            parts = self._parts(index, h, c, grad_h_n, grad_c_n, grad_h, grad_c)
            weights = tensors[first : first + 4]
            call = Call(job.cell, job.batch_first, own_x, None, None, *parts[:2], *weights)
            if any(needs[first : first + 4]):
                of_weights[index] = x.new_empty(sum(plan.job.sizes.weights))
            above = Results(grad, *parts[2:4])
            grad = torch.empty_like(own_x) if index or needs[0] else None
            grads = Gradients(grad, parts[4], parts[5], of_weights[index])
            try:
                plan.launcher.backward(call, self._saved_parts(index, saved), above, grads)
            except Exception as error:
                fail(error)
        return Results(grad, grad_h, grad_c), of_weights

    def saved_arrays(self, index: int, saved: Tensor) -> list[Tensor]:
        """Returns views of what one layer has saved, as its own plan lays that out."""
        (saved,) = gpu.aligned([saved.contiguous()])
        arrays = zip(self._saved_at[index], self.plans[index].saved, strict=True)
        return [
            saved[first : first + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            for first, (shape, dtype) in arrays
        ]

    def _parts(self, index: int, *states: Tensor | None) -> list[Any]:
        offset = index * self._state_bytes
        return [None if each is None else Address(each.data_ptr() + offset) for each in states]

    def _saved_parts(self, index: int, saved: Tensor) -> list[Any]:
        first = saved.data_ptr()
        return [Address(first + offset) for offset in self._saved_at[index]]
