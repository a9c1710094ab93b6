"""Describes the hardware and the versions, for a bug report."""

import contextlib
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

import fastrnn
from fastrnn._ops import choice, preferences


class Gpu(NamedTuple):
    name: str
    usable: bool  # by this torch


def describe() -> dict[str, str]:
    found = gpu()
    cuda, rocm = torch.version.cuda, torch.version.hip
    build = f"ROCm {rocm}" if rocm else f"CUDA {cuda}" if cuda else "without CUDA"
    return {
        "fastrnn": fastrnn.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "torch": f"{torch.__version__}, {build}",
        "Triton": _triton(),
        "NVRTC": _nvrtc(),
        "CPU": _cpu(),
        "GPU": found.name if found else "none",
        "driver": _ask_the_driver("driver_version") or "none",
    }


def gpu() -> Gpu | None:
    """Returns torch's current GPU, or else one that only NVIDIA's driver reports."""
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        arch = "" if torch.version.hip else f"sm_{card.major}{card.minor}, "
        return Gpu(f"{card.name} ({arch}{card.total_memory / 2**30:.0f} GiB)", usable=True)
    if torch.backends.mps.is_available():
        return Gpu("Apple's MPS", usable=True)
    name = _ask_the_driver("name")
    return Gpu(name, usable=False) if name else None


def _cpu() -> str:
    """Names the processor, with its family and model, which a virtual machine's name hides."""
    name = preferences.device_name(torch.device("cpu"))
    if sys.platform == "win32":
        return f"{name}, {platform.processor()}"
    with contextlib.suppress(OSError):
        numbers = re.findall(r"(family|model)\s*: (\d+)", Path("/proc/cpuinfo").read_text())
        name += "".join(f", {key} {number}" for key, number in numbers[:2])
    return name


def _ask_the_driver(field: str) -> str | None:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        answer = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.partition("\n")[0].strip()


def _triton() -> str:
    try:
        import triton
    except ImportError:
        return "none"
    return str(triton.__version__)


def _nvrtc() -> str:
    if isinstance(choice.load("cuda"), str):
        return "unused, without the C++ extension"
    from fastrnn._kernels.cuda import nvrtc

    compiler = nvrtc.load()
    return "none" if isinstance(compiler, str) else compiler.version.removeprefix("NVRTC ")
