"""The rule that picks a backend. It is static, never timed, so that runs repeat."""

import threading
import warnings
from typing import Any, cast

import torch

from fastrnn._backends import gpu, registry, trial
from fastrnn._backends.contract import (
    HALVES,
    Call,
    GpuKernels,
    KernelFailure,
    constant_when_compiled,
)
from fastrnn._backends.trial import Trial

# What "auto" tries, in order, before torch's own layer. "cuda" comes before "triton" for every
# shape: it keeps weights on chip up to H=128 on any card, and launches its steps without Python.
_PREFERRED = {"cuda": ("cuda", "triton"), "cpu": ("cpu",)}
_ON_TRIAL = frozenset(("cuda", "triton"))
# These serve 16 bits by way of float32, so that they too sum and keep their state in it.
FLOAT32_INSIDE = ("cpu", "reference")
_UNTRIED = "make the same call once before graph capture"

# Why kernels failed their trial, or None if they passed. By backend, precision and trial.
_verdicts: dict[tuple[str, str, Trial], str | None] = {}
_trying = threading.Lock()
_warned: set[str] = set()


@constant_when_compiled
def holds_trials(name: str, device: torch.device) -> bool:
    """If not, `choose` needs no fields but the device and the dtype."""
    return not _ON_TRIAL.isdisjoint(_PREFERRED.get(device.type, ()) if name == "auto" else (name,))


@constant_when_compiled
def choose(name: str, special: str | None, *fields: Any) -> str | None:
    """The backend that serves a call, or None if "auto" has no kernels for it.

    `special` names something about the call that no kernel can do, and `fields` are its trial's.
    A named backend serves the call or raises.
    """
    device, dtype = fields[:2]
    if name != "auto":
        registry.check_name(name)
        if name == "reference":
            return name
        reason = _refusal(name, device, dtype)
        reason = reason or (special and f"{special} needs backend='reference'")
        if reason := reason or _verdict(name, fields, untried=None):
            raise registry.refused(name, reason)
        return name
    for name in () if special else _PREFERRED.get(device.type, ()):
        if reason := _refusal(name, device, dtype):
            if reason == registry.refusal(name, device, torch.float32):  # not the call's own fault
                _warn_once(reason, f"fastrnn is taking a slower path: {reason}")
        elif reason := _verdict(name, fields, untried=_UNTRIED):
            key = reason if reason == _UNTRIED else name
            _warn_once(key, f"fastrnn is passing over its {name} backend: {reason}")
        else:
            return name
    return None


def condemn(name: str, call: Call, failure: KernelFailure) -> bool:
    """Keeps "auto" from kernels that have failed on a real call. False if it has no others."""
    if name in _ON_TRIAL:
        _verdicts[_key(name, (call.x.device, call.x.dtype, *trial.describe(call)))] = str(failure)
    return name in _ON_TRIAL


def _refusal(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    widened = dtype in HALVES and name in FLOAT32_INSIDE
    return registry.refusal(name, device, torch.float32 if widened else dtype)


def _key(name: str, fields: tuple[Any, ...]) -> tuple[str, str, Trial]:
    kernels = cast(GpuKernels, registry.load(name))
    small = Trial._make((*fields[:4], *kernels.smallest_alike(*fields[4:7]), *fields[7:]))
    return name, gpu.precision(small.device, small.dtype), small


def _verdict(name: str, fields: tuple[Any, ...], untried: str | None) -> str | None:
    """Why these kernels must not be used. `untried` is the answer where no trial can be held."""
    if name not in _ON_TRIAL:
        return None
    key = _, precision, small = _key(name, fields)
    if key not in _verdicts:
        if not (small.inputs and small.hidden):
            return None  # the op refuses such a call, and says why
        if gpu.is_capturing(small.device):
            return untried
        with _trying:
            if key not in _verdicts:
                _verdicts[key] = _try(name, precision, small)
    return _verdicts[key]


def _try(name: str, precision: str, small: Trial) -> str | None:
    try:
        error = trial.error(name, small)
    except KernelFailure as failure:
        return str(failure)
    if error <= trial.TOLERANCES[precision]:
        return None
    return f"its {precision} kernels differ from the reference by {error:.1e} on this machine"


def _warn_once(key: str, message: str) -> None:
    if key not in _warned:
        _warned.add(key)
        warnings.warn(message, stacklevel=2)
