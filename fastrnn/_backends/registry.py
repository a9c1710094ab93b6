"""The backends by name, and why one is unavailable."""

import functools
import importlib
from typing import cast

import torch

from fastrnn._backends.contract import Kernels

NAMES = ("auto", "cuda", "triton", "cpu", "reference")

_NO_EXTENSION = "the C++ extension did not load ({}); reinstall fastrnn with g++ or clang++ at hand"
_MISSING = {
    "cuda": _NO_EXTENSION,
    "cpu": _NO_EXTENSION,
    "triton": "Triton did not load ({}); it comes with torch's CUDA builds for Linux",
}


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"expected backend to be one of {NAMES}, found {name!r}")


@functools.cache
def load(name: str) -> Kernels | str:
    """A fast backend, or why this installation lacks it. Imported on first use."""
    if name not in _MISSING:
        return "it has no kernels"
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
        raise refused(name, reason)
    return cast(Kernels, load(name))


def refused(name: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"backend {name!r} cannot serve this call: {reason}. backend='auto' picks one that can"
    )
