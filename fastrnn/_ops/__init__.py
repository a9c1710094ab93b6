"""Runs one layer in one direction, on the backend that should serve it."""

import operator
from typing import Any

import torch
from torch import Tensor

from fastrnn import _torch_private
from fastrnn._cells import CELLS
from fastrnn._kernels import forks as forks  # before any fork
from fastrnn._kernels import gpu, reference, segments, tracers
from fastrnn._kernels.contract import (
    HALVES,
    MANY_ROWS,
    Call,
    Job,
    KernelFailure,
    Sizes,
)
from fastrnn._ops import autograd, choice, registry, shapes
from fastrnn._ops.registry import check_name

__all__ = ["attempt", "autocast_dtype", "check_name", "run", "serving"]

_Results = tuple[Tensor, list[Tensor]]


def run(backend: str, call: Call) -> _Results:
    """Returns the output, and the final state as `[h, c]` or `[h]`."""
    results = attempt(backend, call)
    if results is None:
        shapes.measure(call)
        return segments.run_layer(call)
    return results


def attempt(backend: str, call: Call) -> _Results | None:
    """As `run`, but None in place of calling torch's own layer, which can take a whole stack."""
    tensors: Any = tuple(call)[2:]
    eager = call.weight_hr is None and tracers.absent(tensors)
    if not eager or _torch_private.in_autocast():
        if dtype := autocast_dtype(call):
            with torch.autocast(call.x.device.type, enabled=False):
                return run(backend, _cast(call, dtype))
        check_name(backend)
        tracer = tracers.needing_plain_torch(tensors)
        if reason := tracer or (None if call.weight_hr is None else "proj_size"):
            if backend not in ("auto", "reference"):
                raise registry.refused(backend, f"{reason} needs backend='reference'")
            return _without_kernels(backend, call, tracer)
        if torch.compiler.is_compiling() or not all(isinstance(n, int) for n in call.x.shape):
            return _attempt_symbolically(backend, call)

    job = shapes.describe(call)
    chosen = choice.choose(backend, job, call)
    if chosen is None:
        return _without_kernels(backend, call, None)
    try:
        if not eager:
            return autograd.call_ops(chosen.candidate.name, chosen.plan.job.precision, call)
        if job.gradients:
            out, *state = autograd.apply(chosen, call, *tensors[:-1])
            return out, state
        (out, h, c), _, _ = chosen.plan.forward(call)
        return out, [h] if c is None else [h, c]  # type: ignore[list-item, return-value]
    except KernelFailure as failure:
        if backend != "auto" or not choice.disable(chosen.candidate, failure):
            raise
    return attempt(backend, call)


def serving(backend: str, call: Call) -> str:
    """The name of the backend that serves an eager call, or "segments" for torch's own layer."""
    if chosen := choice.choose(backend, shapes.describe(call), call):
        return chosen.candidate.backend
    return "reference" if _needs_the_reference(backend, call, None) else "segments"


def autocast_dtype(call: Call) -> torch.dtype | None:
    """What `run` casts a call to, or None outside autocast."""
    x = call.x
    kind = "cpu" if x.is_cpu else "cuda" if x.is_cuda else None
    if kind is None or not torch.is_autocast_enabled(kind):
        return None
    if x.dtype == torch.float64:
        return torch.float64
    # The CPU kernels are float32, so 16 bits would only add casts.
    return torch.get_autocast_dtype(kind) if kind == "cuda" else call.weight_hh.dtype


def _attempt_symbolically(backend: str, call: Call) -> _Results | None:
    """With T and B unknown, only the backend is chosen. Its op picks the route when it runs."""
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
    """Its name and the precision, by a job of ordinary T and B."""
    backend, sizes = name.partition("/")[0], Sizes(3, MANY_ROWS, inputs, hidden, CELLS[cell].gates)
    job = Job(
        cell, batch_first, sizes, device, dtype, gpu.precision(device, dtype), gradients, bias
    )
    if chosen := choice.choose(backend, job):
        return chosen.candidate.backend if name == "auto" else name, chosen.plan.job.precision
    return None


def _without_kernels(backend: str, call: Call, tracer: str | None) -> _Results | None:
    if not _needs_the_reference(backend, call, tracer):
        return None
    if call.x.dtype in HALVES:
        return _reference_in_float32(call)
    shapes.measure(call)
    return reference.unroll(call)


def _needs_the_reference(backend: str, call: Call, tracer: str | None) -> bool:
    """If not, torch's own layer serves the call."""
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


def _reference_in_float32(call: Call) -> _Results:
    """Serves 16 bits with the sums and the state in float32, as the kernels keep them."""
    shapes.measure(call)
    out, state = run("reference", _cast(call, torch.float32))
    return out.to(call.x.dtype), [part.to(call.x.dtype) for part in state]


def _cast(call: Call, dtype: torch.dtype) -> Call:
    """Casts what torch's autocast would: every floating tensor but a float64 one."""
    castable = (torch.float32, *HALVES)
    fields: list[Any] = [
        f.to(dtype) if isinstance(f, Tensor) and f.dtype in castable else f for f in call
    ]
    return Call(*fields)
