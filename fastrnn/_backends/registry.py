"""The backends by name, and the rule that picks one."""

import functools
import importlib
import warnings
from typing import cast

import torch

from fastrnn._backends.contract import Kernels

NAMES = ("auto", "cuda", "triton", "cpu", "reference")

# What "auto" tries on each kind of device before the reference. Static, so that runs repeat.
_PREFERRED = {"cuda": "triton", "cpu": "cpu"}

_MISSING = {
    "cpu": "the C++ kernels did not load ({}); reinstall fastrnn with g++ or clang++ on the PATH",
    "triton": "Triton did not load ({}); it comes with torch's CUDA builds for Linux",
}


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"expected backend to be one of {NAMES}, found {name!r}")


@functools.cache
def load(name: str) -> Kernels | str:
    """A fast backend, or why this installation lacks it. Imported on first use."""
    if name not in _MISSING:
        return f"this release has no {name} kernels"
    try:
        return cast(Kernels, importlib.import_module(f"fastrnn._backends.{name}"))
    except ImportError as error:
        return _MISSING[name].format(error)


def refusal(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a backend cannot serve such tensors, or None if it can."""
    if name == "reference":
        return None
    kernels = load(name)
    return kernels if isinstance(kernels, str) else kernels.refusal(device, dtype)


def kernels_for(name: str, device: torch.device, dtype: torch.dtype) -> Kernels:
    if reason := refusal(name, device, dtype):
        raise _refused(name, reason)
    return cast(Kernels, load(name))


def choose(name: str, device: torch.device, dtype: torch.dtype, special: str | None = None) -> str:
    """The backend that serves a call. A named one serves it or raises.

    `special` names something about the call that only the reference can do.
    """
    check_name(name)
    if name == "reference":
        return name
    if name != "auto":
        kernels_for(name, device, dtype)
        if special:
            raise _refused(name, f"{special} needs backend='reference'")
        return name
    if special or device.type not in _PREFERRED:
        return "reference"
    name = _PREFERRED[device.type]
    kernels = load(name)
    if isinstance(kernels, str):
        _warn_once(f"fastrnn is using its slow reference backend: {kernels}")
        return "reference"
    return "reference" if kernels.refusal(device, dtype) else name


# What `torch.compiler.assume_constant_result` sets, without the second it takes to import.
choose._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _refused(name: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"backend {name!r} cannot serve this call: {reason}. backend='auto' picks one that can"
    )


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
