"""Runs one scan on the backend that should serve it, and differentiates it.

An eager call goes straight to its plan. Under `torch.compile` or a dispatch mode, it reaches the
same plan through two registered ops.
"""

from typing import Any, cast

import torch
from torch import Tensor

from fastrnn import _torch_private
from fastrnn._kernels import tracers
from fastrnn._kernels.contract import HALVES, MANY_ROWS, Job, KernelFailure
from fastrnn._kernels.scan import reference
from fastrnn._kernels.scan.contract import SCANS, Saved, ScanCall, scan_job
from fastrnn._ops import choice, ops
from fastrnn._ops.scan_launch import ScanPlan


def run(backend: str, call: ScanCall) -> tuple[Tensor, Tensor]:
    """Returns the output, and the final state in the dtype of the call's state."""
    if (narrow := call.h.dtype) in HALVES:
        out, h_n = run(backend, call._replace(h=call.h.float()))
        return out, h_n.to(narrow)
    tensors: Any = tuple(call)[2:]
    a, b, h = tensors[:3]
    gradients = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or h.requires_grad)
    if not tracers.absent(tensors):
        return _run_traced(backend, call, gradients)
    job = _describe(call, gradients)
    while chosen := choice.choose(backend, job):
        plan = cast(ScanPlan, chosen.plan)
        try:
            if gradients:
                return _apply(plan, chosen.candidate.name, *call)  # type: ignore[no-any-return]
            return plan.forward(call)[:2]
        except KernelFailure as failure:
            if backend != "auto" or not choice.disable(chosen.candidate, failure):
                raise
    return reference.unroll(ScanPlan(job).checked(call))


@_torch_private.constant_when_compiled
def serving(backend: str, kind: str, device: torch.device, dtype: torch.dtype) -> str:
    """Names the backend that serves such scans. The answer is the same for any sizes."""
    chosen = choice.choose(backend, scan_job(kind, 3, MANY_ROWS, 2, device, dtype))
    if chosen is None:
        return "reference"
    return chosen.candidate.backend if backend == "auto" else backend


def _describe(call: ScanCall, gradients: bool) -> Job:
    b, first = call.b, call.batch_first
    steps, rows, width = b.shape
    if first:
        steps, rows = rows, steps
    return scan_job(call.kind, steps, rows, width, b.device, b.dtype, gradients, first)


def _run_traced(backend: str, call: ScanCall, gradients: bool) -> tuple[Tensor, Tensor]:
    fields: Any = tuple(call)
    choice.check_name(backend)
    if tracer := tracers.needing_plain_torch(fields[2:]):
        if backend not in ("auto", "reference"):
            raise choice.refused(backend, f"{tracer} needs backend='reference'")
        return reference.unroll(call)
    name = serving(backend, call.kind, call.b.device, call.b.dtype)
    if name == "reference":
        return reference.unroll(call)
    if gradients:  # Dynamo refuses a tensor that is given twice
        views = [tensor.view_as(tensor) for tensor in fields[2:5]]
        return _Scan.apply(None, name, *fields[:2], *views, *fields[5:])  # type: ignore[no-any-return]
    out, h_n = _forward_op(name, False, *fields)
    return out, h_n


class _Scan(torch.autograd.Function):
    """Calls `plan`, or the ops if it is None. It saves no mask, so the caller may reuse them."""

    @staticmethod
    def forward(ctx: Any, plan: ScanPlan | None, backend: str, *fields: Any) -> tuple[Tensor, ...]:
        kind, batch_first, a, b, h, _, _ = fields
        if plan is not None:
            out, h_n, (states, closed) = plan.forward(ScanCall(*fields))
        else:
            out, h_n, closed, *own_states = _forward_op(backend, True, *fields)
            states = own_states[0] if own_states else out
        ctx.save_for_backward(a, b, h, states, closed)
        ctx.set_materialize_grads(False)
        ctx.plan, ctx.backend, ctx.kind, ctx.batch_first = plan, backend, kind, batch_first
        return out, h_n

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_h: Tensor | None) -> tuple[Any, ...]:
        a, b, h, states, closed = kept = ctx.saved_tensors
        call = ScanCall(ctx.kind, ctx.batch_first, a, b, h)
        incoming = torch.zeros_like(b) if grad_out is None else grad_out, grad_h
        if torch.is_grad_enabled() or tracers.are_batched(incoming):
            grads = _by_reference(call, closed, *incoming)
        elif ctx.plan is not None and tracers.absent_from_backward(kept, incoming):
            grads = ctx.plan.backward(call, Saved(states, closed), *incoming)
        else:
            grads = _backward_op(ctx.backend, states, closed, *incoming, *tuple(call))
        return None, None, None, None, *grads, None, None


# Skips the Python in `Function.apply`. Only `torch.func` needs it, and never gets here.
_apply = super(torch.autograd.Function, _Scan).apply


def _by_reference(
    call: ScanCall, closed: Tensor, grad_out: Tensor, grad_h: Tensor | None
) -> list[Tensor]:
    """Differentiates the reference, for `vmap` and for `create_graph=True`."""
    create_graph = torch.is_grad_enabled()
    masks = [mask.T if call.batch_first else mask for mask in (closed[1:], closed[:-1])]
    with torch.enable_grad():
        # Views keep a tensor that is passed twice, or made from another, from counting twice.
        inputs = [tensor.view_as(tensor) for tensor in (call.a, call.b, call.h)]
        inputs = [x if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        results = reference.unroll(ScanCall(call.kind, call.batch_first, *inputs, *masks))
    incoming = grad_out, torch.zeros_like(call.h) if grad_h is None else grad_h
    return list(torch.autograd.grad(results, inputs, incoming, create_graph=create_graph))


def _forward(launch: bool, backend: str, save: bool, *fields: Any) -> list[Any]:
    """Returns the output and the final state. `save` adds the boundaries and a gated scan's h."""
    call = ScanCall(*fields)
    out, h_n, (states, closed) = _plan(launch, backend, call, save).forward(call)
    if not save:
        return [out, h_n]
    return [out, h_n, closed, states] if SCANS[call.kind].gated else [out, h_n, closed]


def _backward(launch: bool, backend: str, *rest: Any) -> list[Tensor]:
    call = ScanCall(*rest[4:])
    return _plan(launch, backend, call, True).backward(call, Saved(*rest[:2]), *rest[2:4])


def _plan(launch: bool, backend: str, call: ScanCall, gradients: bool) -> ScanPlan:
    job = _describe(call, gradients)
    return cast(ScanPlan, ops.plan_for(backend, job)) if launch else ScanPlan(job)


_CALL = "str kind, bool batch_first, Tensor a, Tensor b, Tensor h, Tensor? done, Tensor? reset"
_forward_op = ops.register(f"scan_forward(str backend, bool save, {_CALL}) -> Tensor[]", _forward)
_backward_op = ops.register(
    "scan_backward(str backend, Tensor states, Tensor closed, Tensor grad_out, Tensor? grad_h, "
    f"{_CALL}) -> Tensor[]",
    _backward,
)
