"""Runs a stack of layers as one eager call, with one node in autograd's graph."""

from typing import Any

import torch
from torch import Tensor

from fastrnn._kernels import gpu, tracers
from fastrnn._kernels.contract import Call, KernelFailure
from fastrnn._kernels.reference import Outputs
from fastrnn._ops import autograd, choice, shapes
from fastrnn._ops.choice import Choice
from fastrnn._ops.stack_launch import FIRST_WEIGHT, StackPlan

_TAKE_ADDRESSES = {"cpu", "cuda"}  # the backends whose launchers take an `Address`


def run(backend: str, call: Call, upper: list[Any]) -> Outputs | None:
    """Runs a stack on the kernels, or returns None if its layers must run one by one.

    `call` is the first layer's, but with the states of all layers. `upper` has the four weights of
    each further layer, end to end. Nothing may be tracing.
    """
    job = shapes.describe(call)
    could_need = torch.is_grad_enabled() and not job.gradients
    if could_need and any(weight is not None and weight.requires_grad for weight in upper):
        return None  # so that the frozen layers below save nothing
    first, layers = choice.choose(backend, job), 1 + len(upper) // 4
    plan = first and (first.plan.stacks.get(layers) or _plan(backend, first, layers))
    if plan is None:
        return None
    try:
        if job.gradients:
            out, *state = _apply(plan, *call[2:-1], *upper)
            return out, state
        return plan.forward((*call[2:-1], *upper))[:2]
    except KernelFailure:
        return None  # run alone, the failed layer will raise or take another route


class FastRnnStack(torch.autograd.Function):
    """Runs a stack as one autograd node. Like `FastRnn`, it saves no result or mask."""

    @staticmethod
    def forward(ctx: Any, plan: StackPlan, *tensors: Any) -> tuple[Tensor, ...]:
        out, state, kept = plan.forward(tensors)
        ctx.save_for_backward(tensors[0], None, None, *tensors[3:], *kept)
        ctx.set_materialize_grads(False)
        ctx.plan, ctx.masked = plan, tensors[1] is not None or tensors[2] is not None
        return out, *state

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        all_kept, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        tensors, kept = all_kept[: len(needs)], all_kept[len(needs) :]
        if torch.is_grad_enabled() or not tracers.absent_from_backward(all_kept, incoming):
            return None, *_without_addresses(ctx, tensors, kept, incoming, needs)
        (x, h, c), of_weights = ctx.plan.backward(
            tensors, kept, autograd.as_results(incoming), needs
        )
        found = [x, None, None, h, c]
        for flat in of_weights:
            found += autograd.split_weights(flat, tensors[len(found)], tensors[len(found) + 1])
        return (
            None,
            *[grad if need else None for grad, need in zip(found, needs, strict=True)],
        )


_apply = super(torch.autograd.Function, FastRnnStack).apply  # as `autograd.apply`


def _plan(backend: str, first: Choice, layers: int) -> StackPlan | None:
    """Plans a stack, and keeps that for as long as its first layer's plan."""
    job = first.plan.job
    upper = choice.choose(backend, job._replace(sizes=job.sizes._replace(inputs=job.sizes.hidden)))
    if upper is None or not {first.candidate.backend, upper.candidate.backend} <= _TAKE_ADDRESSES:
        return None
    plan = StackPlan([first] + [upper] * (layers - 1))
    if not gpu.is_capturing(job.device):  # where `choose` may have passed over an unchecked route
        first.plan.stacks[layers] = plan
    return plan


def _without_addresses(
    ctx: Any, tensors: Any, kept: Any, incoming: tuple[Tensor | None, ...], needs: tuple[bool, ...]
) -> list[Tensor | None]:
    """Runs backward where addresses cannot be used: on each layer's op, or on the reference."""
    plan, job, (grad, *of_final) = ctx.plan, ctx.plan.job, incoming
    if autograd.needs_the_reference(incoming):
        closed = plan.saved_arrays(0, kept[0])[-1]
        masks = autograd.saved_masks(closed, job.batch_first) if ctx.masked else (None, None)
        tensors = tensors[0], *masks, *tensors[3:]
        return autograd.by_reference(job.cell, job.batch_first, tensors, incoming, needs)

    by_layer: list[list[Any]] = []
    for index in reversed(range(len(plan.choices))):
        x, first = kept[index] if index else tensors[0], FIRST_WEIGHT + 4 * index
        own = *_of_layer(index, tensors[3:FIRST_WEIGHT]), *tensors[first : first + 4]
        call = Call(job.cell, job.batch_first, x, None, None, *own)
        own_needs = index > 0 or needs[0], *needs[1:FIRST_WEIGHT], *needs[first : first + 4]
        how = plan.choices[index].candidate.name, job.precision, ctx.masked
        saved, above = plan.saved_arrays(index, kept[0]), (grad, *_of_layer(index, of_final))
        by_layer.insert(0, autograd.by_ops(*how, call, saved, above, own_needs))
        grad = by_layer[0][0]
    of_state = [torch.stack([each[i] for each in by_layer]) if needs[i] else None for i in (3, 4)]
    return [grad, None, None, *of_state, *(g for each in by_layer for g in each[FIRST_WEIGHT:])]


def _of_layer(index: int, state: Any) -> list[Any]:
    return [None if part is None else part[index] for part in state]
