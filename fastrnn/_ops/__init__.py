"""Runs one layer in one direction, or a stack of layers, on the backend that should serve it."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastrnn import _torch_private
from fastrnn._cells import CELLS
from fastrnn._kernels import forks as forks  # before any fork
from fastrnn._kernels import gpu, reference, segments, tracers
from fastrnn._kernels.contract import HALVES, MANY_ROWS, Call, Job, KernelFailure, Sizes
from fastrnn._kernels.reference import Outputs
from fastrnn._ops import autograd, choice, shapes, stack


def run(backend: str, call: Call) -> Outputs | None:
    """Runs a call on a kernel or on the reference.

    Returns None where torch's own layer should serve it, which can take a module's whole stack.
    """
    tensors: Any = tuple(call)[2:]
    direct = call.weight_hr is None and tracers.absent(tensors)
    if not direct or _torch_private.in_autocast():
        if dtype := autocast_dtype(call):
            with torch.autocast(call.x.device.type, enabled=False):
                call = Call(*_cast(call, dtype))
                return run(backend, call) or run_in_torch(call)
        choice.check_name(backend)
        tracer = tracers.needing_plain_torch(tensors)
        if reason := tracer or (None if call.weight_hr is None else "proj_size"):
            if backend not in ("auto", "reference"):
                raise choice.refused(backend, f"{reason} needs backend='reference'")
            return _without_kernels(backend, call, tracer)
        if torch.compiler.is_compiling() or not all(isinstance(n, int) for n in call.x.shape):
            return _run_symbolically(backend, call)

    job = shapes.describe(call)
    while chosen := choice.choose(backend, job, call):
        try:
            if not direct:
                return autograd.call_ops(chosen.candidate.name, chosen.plan.job.precision, call)
            if job.gradients:
                out, *state = autograd.apply(chosen, call, *tensors[:-1])
                return out, state
            (out, h, c), _ = chosen.plan.forward(call)
            return out, [h] if c is None else [h, c]  # type: ignore[list-item, return-value]
        except KernelFailure as failure:
            if backend != "auto" or not choice.disable(chosen.candidate, failure):
                raise
    return _without_kernels(backend, call, None)


def run_stack(backend: str, call: Call, upper: list[Any]) -> Outputs | None:
    """Runs all layers of a stack at once, or returns None if each should go through `run`.

    `call` is the first layer's, but with the states of all layers. `upper` has the four weights of
    each further layer, end to end.
    """
    tensors: Any = tuple(call)[2:]
    if not tracers.absent((*tensors, *upper)) or not call.x.numel():
        return None
    if _torch_private.in_autocast() and (dtype := autocast_dtype(call)):
        with torch.autocast(call.x.device.type, enabled=False):
            return stack.run(backend, Call(*_cast(call, dtype)), _cast(upper, dtype))
    return stack.run(backend, call, upper)


def run_in_torch(call: Call) -> Outputs:
    """Runs a call on torch's own layer, once between each reset and the next."""
    shapes.measure(call)
    return segments.run_layer(call)


def serving(backend: str, call: Call) -> str:
    """Names the backend that serves an eager call, or "segments" for torch's own layer."""
    if call.weight_hr is None and (chosen := choice.choose(backend, shapes.describe(call), call)):
        return chosen.candidate.backend
    return "reference" if _needs_the_reference(backend, call, None) else "segments"


def autocast_dtype(call: Call) -> torch.dtype | None:
    """Returns the dtype that `run` casts a call to, or None outside autocast."""
    x = call.x
    kind = "cpu" if x.is_cpu else "cuda" if x.is_cuda else None
    if kind is None or not torch.is_autocast_enabled(kind):
        return None
    if x.dtype == torch.float64:
        return torch.float64
    # The CPU kernels are float32, so 16 bits would only add casts.
    return torch.get_autocast_dtype(kind) if kind == "cuda" else call.weight_hh.dtype


def _run_symbolically(backend: str, call: Call) -> Outputs | None:
    """Chooses only the backend, since T and B are unknown. Its op picks the route when it runs."""
    x, bias = call.x, call.bias_ih is not None or call.bias_hh is not None
    inputs, hidden = (operator.index(w.shape[1]) for w in (call.weight_ih, call.weight_hh))
    options = call.batch_first, shapes.needs_gradients(call), bias
    found = _choose_backend(backend, call.cell, inputs, hidden, x.device, x.dtype, *options)
    if found is None:
        return _without_kernels(backend, call, None)
    name, precision = found
    return autograd.call_ops(name, precision, call)


@_torch_private.constant_when_compiled
def _choose_backend(
    name: str,
    cell: str,
    inputs: int,
    hidden: int,
    device: torch.device,
    dtype: torch.dtype,
    batch_first: bool,
    gradients: bool,
    bias: bool,
) -> tuple[str, str] | None:
    """Returns the backend's name and the precision, for a job of ordinary T and B."""
    backend, sizes = name.partition("/")[0], Sizes(3, MANY_ROWS, inputs, hidden, CELLS[cell].gates)
    job = Job(
        cell, batch_first, sizes, device, dtype, gpu.precision(device, dtype), gradients, bias
    )
    if chosen := choice.choose(backend, job):
        return chosen.candidate.backend if name == "auto" else name, chosen.plan.job.precision
    return None


def _without_kernels(backend: str, call: Call, tracer: str | None) -> Outputs | None:
    if not _needs_the_reference(backend, call, tracer):
        return None
    shapes.measure(call)
    if (dtype := call.x.dtype) not in HALVES:
        return reference.unroll(call)
    out, state = reference.unroll(Call(*_cast(call, torch.float32)))  # as the kernels keep sums
    return out.to(dtype), [part.to(dtype) for part in state]


def _needs_the_reference(backend: str, call: Call, tracer: str | None) -> bool:
    """Tells whether the reference must serve a call in place of torch's own layer."""
    x, masked = call.x, call.done is not None or call.reset is not None
    if backend == "reference":
        return True
    if x.is_cpu and x.dtype in HALVES:  # torch's layer would keep its sums and c in 16 bits too
        return True
    if tracer:  # without a mask, an export holds torch's own layer, and takes any T
        return masked or tracer != tracers.EXPORT
    if torch.compiler.is_compiling() or x.is_meta or not x.numel():
        return True
    return masked and gpu.is_capturing(x.device)


def _cast(fields: Iterable[Any], dtype: torch.dtype) -> list[Any]:
    """Casts what torch's autocast would: every floating tensor but a float64 one."""
    castable = (torch.float32, *HALVES)
    return [f.to(dtype) if isinstance(f, Tensor) and f.dtype in castable else f for f in fields]
