"""The hardware and versions that a result was measured with."""

import contextlib
import datetime
import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

import torch


def _output(*command: str) -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=20
        ).strip()
    return None


def describe(device: str, package_paths: list[str]) -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    fields = (
        dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo.read_text(), re.M)) if cpuinfo.exists() else {}
    )
    found: dict[str, object] = {
        "date": datetime.date.today().isoformat(),
        "commit": _output("git", "describe", "--always", "--dirty"),
        "cpu": fields.get("model name", platform.processor()),
        "cpu_family_and_model": [fields.get("cpu family"), fields.get("model")],
        "cores": os.cpu_count(),
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "python": platform.python_version(),
        "environment": {k: v for k, v in os.environ.items() if k.startswith(("OMP_", "MALLOC_"))},
    }
    found |= packages(package_paths)
    if device == "cuda":
        found["gpu"] = torch.cuda.get_device_name()
        found["driver"] = _output(
            "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
        )
        found["cuda"], found["cudnn"] = torch.version.cuda, torch.backends.cudnn.version()
    return found


def packages(paths: list[str]) -> dict[str, str | None]:
    """Their versions, read without importing them."""
    found = {}
    for package in ("torch", "triton", "torchrl", "skrl", "rsl_rl_lib", "rl_games", "sb3_contrib"):
        installed = importlib.metadata.distributions(name=package, path=paths)
        found[package] = next((distribution.version for distribution in installed), None)
    return found
