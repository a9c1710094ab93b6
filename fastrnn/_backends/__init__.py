"""Runs one layer in one direction, on the backend that should serve it."""

from typing import Any

import torch
from torch import Tensor

from fastrnn._backends import autograd, choice, gpu, reference, segments, trial, watchers
from fastrnn._backends import forks as forks  # before any fork
from fastrnn._backends.contract import HALVES, Call, KernelFailure, measure
from fastrnn._backends.registry import check_name

__all__ = ["autocast_dtype", "check_name", "run", "serving"]


def run(backend: str, call: Call, name: str | None = None) -> tuple[Tensor, list[Tensor]]:
    """Returns the output, and the final state as `[h, c]` or `[h]`.

    `name` is what `serving` said of this call, if the caller has asked already.
    """
    if dtype := autocast_dtype(call):
        with torch.autocast(call.x.device.type, enabled=False):
            return run(backend, _cast(call, dtype), name)

    name = name or serving(backend, call)
    if name in choice.FLOAT32_INSIDE and (dtype := call.x.dtype) in HALVES:
        measure(call)
        out, state = run(backend, _cast(call, torch.float32), name)
        return out.to(dtype), [part.to(dtype) for part in state]
    if name in ("reference", "segments"):
        measure(call)
        return reference.run(call) if name == "reference" else segments.run(call)
    try:
        return autograd.run(name, call)
    except KernelFailure as failure:
        if backend != "auto" or not choice.condemn(name, call, failure):
            raise
    return run(backend, call)


def serving(backend: str, call: Call) -> str:
    """The name of the backend that serves a call, or "segments" for torch's own layer."""
    x, watcher = call.x, watchers.active()
    special = watcher or (None if call.weight_hr is None else "proj_size")
    device, dtype = x.device, autocast_dtype(call) or x.dtype
    shape = trial.describe(call) if not special and choice.holds_trials(backend, device) else ()
    if name := choice.choose(backend, special, device, dtype, *shape):
        return name
    if x.is_cpu and dtype in HALVES:  # torch's layer would keep its sums and c in 16 bits too
        return "reference"
    if watcher:  # without a mask, an export holds torch's own layer, and takes any T
        return "segments" if watcher == watchers.EXPORT and call.closed is None else "reference"
    if torch.compiler.is_compiling() or x.is_meta or not x.numel():
        return "reference"
    return "reference" if call.closed is not None and gpu.is_capturing(device) else "segments"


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


def _cast(call: Call, dtype: torch.dtype) -> Call:
    """Casts what torch's autocast would: every floating tensor but a float64 one."""
    castable = (torch.float32, *HALVES)
    fields: list[Any] = [
        f.to(dtype) if isinstance(f, Tensor) and f.dtype in castable else f for f in call
    ]
    return Call(*fields)
