"""Runs one layer in one direction, on the backend that should serve it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastrnn._backends import autograd, reference
from fastrnn._backends.contract import Call, measure
from fastrnn._backends.registry import check_name, choose

__all__ = ["check_name", "run"]

_HALVES = (torch.float16, torch.bfloat16)
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # since torch 2.7


def run(backend: str, call: Call) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Returns the output, and the final state as `(h, c)` or `(h,)`."""
    kind = call.x.device.type
    if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        # The CPU kernels are float32, and faster than the reference is in 16 bits.
        dtype = torch.get_autocast_dtype(kind) if kind == "cuda" else call.weight_hh.dtype
        with torch.autocast(kind, enabled=False):
            return run(backend, _autocast(call, dtype))

    backend = choose(backend, call.x.device, call.x.dtype, _beyond_kernels(call))
    if backend != "reference":
        return autograd.run(backend, call)
    measure(call)
    if call.x.dtype not in _HALVES:
        return reference.run(call)
    # Like the kernels, it sums and keeps its state in float32.
    out, state = reference.run(_autocast(call, torch.float32))
    return out.to(call.x.dtype), tuple(part.to(call.x.dtype) for part in state)


def _beyond_kernels(call: Call) -> str | None:
    if call.weight_hr is not None:
        return "proj_size"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func or forward-mode differentiation"
    if torch.jit.is_tracing() or _is_exporting():  # type: ignore[attr-defined, no-untyped-call]
        return "a trace or an export, which has to run without fastrnn,"
    return None


def _autocast(call: Call, dtype: torch.dtype) -> Call:
    """Casts what torch's autocast would: every floating tensor but a float64 one."""
    castable = (torch.float32, *_HALVES)
    fields: list[Any] = [
        f.to(dtype) if isinstance(f, Tensor) and f.dtype in castable else f for f in call
    ]
    return Call(*fields)
