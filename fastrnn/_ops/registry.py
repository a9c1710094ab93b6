"""The backends by name, and why one is unavailable."""

import functools
import importlib
import sys
from typing import cast

import torch

from fastrnn import _extension
from fastrnn._kernels import gpu
from fastrnn._kernels.contract import Backend

WITH_KERNELS = ("cuda", "triton", "cpu")
NAMES = ("auto", *WITH_KERNELS, "reference")


def check_name(name: str) -> None:
    """A backend with kernels may be followed by one of its routes, as in "cuda/row"."""
    if name not in NAMES and str(name).partition("/")[0] not in WITH_KERNELS:
        raise ValueError(f"expected backend to be one of {NAMES}, found {name!r}")


@functools.cache
def load(name: str) -> Backend | str:
    """A backend with kernels, or why this installation lacks it. Imported on first use."""
    if name != "triton" and (reason := _extension.why_stale()):
        return reason
    try:
        return cast(Backend, importlib.import_module(f"fastrnn._kernels.{name}"))
    except ImportError as error:
        if name == "triton":
            return f"Triton did not load ({error}); it comes with torch's CUDA builds for Linux"
        if sys.platform == "win32":
            return "the C++ extension does not build on Windows; it needs Linux, such as WSL 2"
        return (
            f"the C++ extension did not load ({error}); install g++ or clang++, and Python's "
            "headers (python3-dev on Ubuntu), then install fastrnn again with pip's "
            "--force-reinstall --no-deps --no-cache-dir"
        )


def get(name: str) -> Backend:
    """A backend that is known to have loaded."""
    return cast(Backend, load(name))


def refusal(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a backend with kernels cannot serve such tensors, or None if it can."""
    # First, since no advice about the installation would help such a card.
    if name != "cpu" and device.type == "cuda" and (reason := gpu.device_refusal(device)):
        return reason
    backend = load(name)
    return backend if isinstance(backend, str) else backend.refusal(device, dtype)


def refused(name: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"backend {name!r} cannot serve this call: {reason}. backend='auto' picks one that can"
    )
