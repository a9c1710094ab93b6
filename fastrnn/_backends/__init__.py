"""Runs one layer in one direction, on the backend that should serve it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastrnn._backends import autograd, choice, gpu, reference, segments, trial
from fastrnn._backends.contract import Call, KernelFailure, measure
from fastrnn._backends.registry import check_name

__all__ = ["check_name", "run", "serving"]

_HALVES = (torch.float16, torch.bfloat16)
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # since torch 2.7


def run(backend: str, call: Call) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Returns the output, and the final state as `(h, c)` or `(h,)`."""
    if dtype := _autocast_dtype(call):
        with torch.autocast(call.x.device.type, enabled=False):
            return run(backend, _cast(call, dtype))

    name = serving(backend, call)
    if name not in ("reference", "segments"):
        try:
            return autograd.run(name, call)
        except KernelFailure as failure:
            if backend != "auto" or not choice.condemn(name, trial.describe(call), failure):
                raise
        return run(backend, call)
    measure(call)
    if name == "segments":
        return segments.run(call)
    if call.x.dtype not in _HALVES:
        return reference.run(call)
    # Like the kernels, it sums and keeps its state in float32.
    out, state = reference.run(_cast(call, torch.float32))
    return out.to(call.x.dtype), tuple(part.to(call.x.dtype) for part in state)


def serving(backend: str, call: Call) -> str:
    """The name of the backend that serves a call, or "segments" for torch's own layer."""
    transform = _transform()
    special = transform or (None if call.weight_hr is None else "proj_size")
    device, dtype, *rest = trial.describe(call)
    if name := choice.choose(backend, special, device, _autocast_dtype(call) or dtype, *rest):
        return name
    reads_mask = not (transform or torch.compiler.is_compiling() or gpu.is_capturing(device))
    # On the CPU, torch would keep its sums in 16 bits too.
    torch_serves = device.type != "meta" and not (device.type == "cpu" and dtype in _HALVES)
    return "segments" if reads_mask and torch_serves and call.x.numel() else "reference"


def _transform() -> str | None:
    """What is watching the call, if it has to see plain torch."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func or forward-mode differentiation"
    if torch.jit.is_tracing() or _is_exporting():  # type: ignore[attr-defined, no-untyped-call]
        return "a trace or an export, which has to run without fastrnn,"
    return None


def _autocast_dtype(call: Call) -> torch.dtype | None:
    kind = call.x.device.type
    if kind not in ("cpu", "cuda") or not torch.is_autocast_enabled(kind):
        return None
    if call.x.dtype == torch.float64:
        return torch.float64
    # The CPU kernels are float32, and faster than the reference is in 16 bits.
    return torch.get_autocast_dtype(kind) if kind == "cuda" else call.weight_hh.dtype


def _cast(call: Call, dtype: torch.dtype) -> Call:
    """Casts what torch's autocast would: every floating tensor but a float64 one."""
    castable = (torch.float32, *_HALVES)
    fields: list[Any] = [
        f.to(dtype) if isinstance(f, Tensor) and f.dtype in castable else f for f in call
    ]
    return Call(*fields)
