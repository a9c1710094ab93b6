"""Differentiates the kernels, whether a call reaches them directly or through the ops.

An `autograd.Function` that takes `ctx` costs less host time than `register_autograd` does.
"""

from typing import Any

import torch
from torch import Tensor

from fastrnn._cells import CELLS
from fastrnn._kernels import reference, tracers
from fastrnn._kernels.contract import HALVES, Call, Gradients, Results
from fastrnn._ops import ops, shapes
from fastrnn._ops.choice import Choice

_Grads = tuple[Tensor | None, ...]


def call_ops(backend: str, precision: str, call: Call) -> tuple[Tensor, list[Tensor]]:
    if shapes.needs_gradients(call):
        tensors: Any = tuple(call)[2:-1]
        if torch.compiler.is_dynamo_compiling():  # it refuses a tensor given twice, as h and c
            tensors = _views(tensors)
        out, *state = FastRnnOps.apply(backend, precision, call.cell, call.batch_first, *tensors)
    else:
        out, *state = ops.forward(backend, precision, False, *tuple(call)[:-1])
    return out, state


class FastRnn(torch.autograd.Function):
    """Calls the kernels directly. It saves no result or mask, so the caller may overwrite them."""

    @staticmethod
    def forward(ctx: Any, choice: Choice, call: Call, *tensors: Any) -> tuple[Tensor | None, ...]:
        results, saved = choice.plan.forward(call)
        ctx.save_for_backward(call.x, None, None, *tensors[3:], *saved)
        ctx.set_materialize_grads(False)
        ctx.choice, ctx.masked = choice, call.done is not None or call.reset is not None
        return results[: 2 if results.c is None else 3]

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> _Grads:
        (candidate, plan), kept = ctx.choice, ctx.saved_tensors
        job, needs = plan.job, ctx.needs_input_grad[2:]
        call, saved = Call(job.cell, job.batch_first, *kept[:9]), list(kept[9:])
        if torch.is_grad_enabled() or not tracers.absent_from_backward(kept, incoming):
            how = candidate.name, job.precision, ctx.masked
            return None, None, *by_ops(*how, call, saved, incoming, needs)
        grads = plan.backward(call, saved, as_results(incoming), _wanted(needs))
        return None, None, *_by_input(call, grads, needs)


# Skips the Python in `Function.apply`. Only `torch.func` needs it, and never gets here.
apply = super(torch.autograd.Function, FastRnn).apply


class FastRnnOps(torch.autograd.Function):
    """Calls the kernels through the registered ops, and otherwise works as `FastRnn` does."""

    @staticmethod
    def forward(
        ctx: Any, backend: str, precision: str, cell: str, batch_first: bool, *tensors: Any
    ) -> tuple[Tensor, ...]:
        returned = ops.forward(backend, precision, True, cell, batch_first, *tensors)
        count = 1 + CELLS[cell].states
        ctx.save_for_backward(tensors[0], None, None, *tensors[3:], *returned[count:])
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.precision = backend, precision
        ctx.cell, ctx.batch_first = cell, batch_first
        ctx.masked = tensors[1] is not None or tensors[2] is not None
        return tuple(returned[:count])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> _Grads:
        kept, needs = ctx.saved_tensors, ctx.needs_input_grad[4:]
        call = Call(ctx.cell, ctx.batch_first, *kept[:9])
        how = ctx.backend, ctx.precision, ctx.masked
        return None, None, None, None, *by_ops(*how, call, list(kept[9:]), incoming, needs)


def by_ops(
    backend: str,
    precision: str,
    masked: bool,
    call: Call,
    saved: list[Tensor],
    incoming: _Grads,
    needs: tuple[bool, ...],
) -> list[Tensor | None]:
    """Returns a gradient for each tensor of a call, where the kernels cannot be called directly."""
    if needs_the_reference(incoming):
        masks = saved_masks(saved[-1], call.batch_first) if masked else (None, None)
        tensors = call.x, *masks, *tuple(call)[5:-1]
        return by_reference(call.cell, call.batch_first, tensors, incoming, needs)
    need_x, need_state, need_weights = wanted = _wanted(needs)
    returned = ops.backward(
        backend, precision, *wanted, saved, *as_results(incoming), *tuple(call)[:-1]
    )
    grads = Gradients(
        returned[0] if need_x else None,
        returned[int(need_x)] if need_state else None,
        returned[int(need_x) + 1] if need_state and call.c is not None else None,
        returned[-1] if need_weights else None,
    )
    return _by_input(call, grads, needs)


def needs_the_reference(incoming: _Grads) -> bool:
    """Tells whether no kernel serves a backward pass: under `vmap`, or `create_graph=True`."""
    return torch.is_grad_enabled() or tracers.are_batched(incoming)


def saved_masks(closed: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Returns a `done` and a `reset` that close the same boundaries as forward's masks did."""
    return (closed[1:].T, closed[:-1].T) if batch_first else (closed[1:], closed[:-1])


def split_weights(flat: Tensor | None, weight_ih: Tensor, weight_hh: Tensor) -> _Grads:
    """Splits the kernels' flat gradient into those of a layer's two matrices and two biases."""
    if flat is None:
        return None, None, None, None
    (lines, inputs), hidden = weight_ih.shape, weight_hh.shape[1]
    parts = flat.split_with_sizes([lines * inputs, lines * hidden, lines, lines])
    return parts[0].view(lines, inputs), parts[1].view(lines, hidden), parts[2], parts[3]


def _views(tensors: tuple[Any, ...]) -> list[Any]:
    return [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]


def as_results(incoming: _Grads) -> Results:
    return Results(incoming[0], incoming[1], incoming[2] if len(incoming) == 3 else None)


def _wanted(needs: tuple[bool, ...]) -> tuple[bool, bool, bool]:
    """Reduces the flags of a call's tensors to those for x, the state and the weights."""
    return needs[0], needs[3] or needs[4], any(needs[5:])


def _by_input(call: Call, grads: Gradients, needs: tuple[bool, ...]) -> list[Tensor | None]:
    """Splits the kernels' gradients into one for each tensor of a call."""
    of_weights = split_weights(grads.weights, call.weight_ih, call.weight_hh)
    found = grads.x, None, None, grads.h, grads.c, *of_weights
    return [grad if need else None for grad, need in zip(found, needs, strict=True)]


def by_reference(
    cell: str,
    batch_first: bool,
    tensors: tuple[Any, ...],
    incoming: _Grads,
    needs: tuple[bool, ...],
) -> list[Tensor | None]:
    """Differentiates a replay of the reference, as for a gradient penalty.

    `tensors` are those of a call. A stack's go on with four weights for each further layer.
    """
    create_graph, dtype = torch.is_grad_enabled(), tensors[0].dtype
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        # Views keep a tensor passed twice, or a state made from these weights, from counting twice.
        inputs = _views(tensors)
        wide: list[Any] = [t.float() if t is not None and t.dtype in HALVES else t for t in inputs]
        (out, done, reset, h, c), weights, finals = wide[:5], wide[5:], []
        for index in range(layers := len(weights) // 4):
            own = [s if s is None or layers == 1 else s[index : index + 1] for s in (h, c)]
            own += weights[4 * index : 4 * index + 4]
            out, final = reference.unroll(Call(cell, batch_first, out, done, reset, *own))
            finals.append(final)
        state = map(torch.cat, zip(*finals, strict=True))
        results = [result.to(dtype) for result in (out, *state)]
    grads = [
        torch.zeros_like(r) if g is None else g for r, g in zip(results, incoming, strict=True)
    ]
    wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
    found = iter(torch.autograd.grad(results, wanted, grads, create_graph=create_graph))
    return [next(found) if need else None for need in needs]
