"""Finds out whether the installed Triton can compile for a card, and run on this machine."""

import functools
import re

import torch
import triton

from fastrnn._kernels import gpu


@functools.cache
def refusal(device: torch.device) -> str | None:
    if reason := gpu.device_refusal(device, oldest=(8, 0)):  # its products need tf32's `mma`
        return reason
    version = tuple(map(int, re.findall(r"\d+", triton.__version__)[:3]))
    major, minor = torch.cuda.get_device_capability(device)
    if major >= 11 and version < (3, 3, 1):  # its compiler would abort the process
        return (
            f"Triton {triton.__version__} cannot compile for sm_{major}{minor}; "
            "torch 2.7.1 and later bring one that can"
        )
    try:
        _start()
    except Exception as error:  # Triton's own, or its C compiler's
        return (
            f"Triton did not start ({type(error).__name__}: {str(error)[:200]}); it needs gcc or "
            "clang, Python's headers (python3-dev on Ubuntu) and the driver's libcuda.so.1"
        )
    return None


def _start() -> None:
    """Asks Triton about the device, which makes it compile its own launcher from C."""
    triton.runtime.driver.active.get_current_target()
