"""Gradients for the registered ops.

An `autograd.Function` that takes `ctx` costs less host time than `register_autograd` does.
"""

from typing import Any

import torch
from torch import Tensor

from fastrnn._backends import ops, reference, watchers
from fastrnn._backends.contract import Call


def is_needed(call: Call) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in call[2:])


def run(backend: str, call: Call) -> tuple[Tensor, list[Tensor]]:
    tensors = call[2:-1]
    if is_needed(call):
        out, *state = _Layer.apply(backend, call.cell, call.batch_first, *tensors)
    else:
        out, *state = ops.forward(backend, False, call.cell, call.batch_first, *tensors)
    return out, state


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, cell: str, batch_first: bool, *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        returned = ops.forward(backend, True, cell, batch_first, *tensors)
        count = 3 if cell == "lstm" else 2
        # No result is saved, so the caller may change any of them in place.
        ctx.save_for_backward(*tensors, *returned[count:])
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.cell, ctx.batch_first = backend, cell, batch_first
        ctx.inputs = len(tensors)
        return tuple(returned[:count])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors
        call = Call(ctx.cell, ctx.batch_first, *kept[: ctx.inputs])
        needs = ctx.needs_input_grad[3:]
        if torch.is_grad_enabled() or watchers.batches(incoming):
            grads = _reference_gradients(call, incoming, needs)
        else:
            grads = _kernel_gradients(ctx.backend, call, list(kept[ctx.inputs :]), incoming, needs)
        return None, None, None, *grads


def _kernel_gradients(
    backend: str,
    call: Call,
    saved: list[Tensor],
    incoming: tuple[Tensor | None, ...],
    needs: tuple[bool, ...],
) -> list[Tensor | None]:
    need_x, need_state, need_weights = needs[0], needs[2] or needs[3], any(needs[4:])
    grad_c = None if call.c is None else incoming[2]
    returned = ops.backward(
        backend, need_x, need_state, need_weights, saved, *incoming[:2], grad_c, *call[:-1]
    )
    grads: list[Tensor | None] = [returned[0] if need_x else None, None]
    grads += [*returned[need_x:], None][:2] if need_state else [None, None]
    if need_weights:
        w_ih, w_hh = call.weight_ih, call.weight_hh
        parts = returned[-1].split_with_sizes([w_ih.numel(), w_hh.numel(), len(w_hh), len(w_hh)])
        grads += [parts[0].view(w_ih.shape), parts[1].view(w_hh.shape), parts[2], parts[3]]
    else:
        grads += [None] * 4
    return [grad if need else None for grad, need in zip(grads, needs, strict=True)]


def _reference_gradients(
    call: Call, incoming: tuple[Tensor | None, ...], needs: tuple[bool, ...]
) -> list[Tensor | None]:
    """Replays the reference, for `vmap` and for `create_graph=True`, as in a gradient penalty."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(call.x.device.type, enabled=False):
        # Views keep a tensor passed twice, or a state made from these weights, from counting twice.
        inputs: list[Any] = [None if t is None else t.view_as(t) for t in call[2:-1]]
        out, state = reference.run(Call(call.cell, call.batch_first, *inputs))
    results = (out, *state)
    grads = [
        torch.zeros_like(r) if g is None else g for r, g in zip(results, incoming, strict=True)
    ]
    wanted = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
    found = iter(torch.autograd.grad(results, wanted, grads, create_graph=create_graph))
    return [next(found) if need else None for need in needs]
