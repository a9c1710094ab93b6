"""Saves and loads the routes that `fastrnn bench --save` keeps for "auto".

The file is a cache, so whatever is wrong with it gives the usual choice. It holds the name of a
route by device, by versions, and by job:

    {"NVIDIA L4": {"fastrnn 0.2.0, torch 2.7.1, ...": {"GRU,B=64,...,tf32": "cuda/row"}}}
"""

import contextlib
import functools
import importlib.metadata
import json
import platform
import re
from pathlib import Path

import torch

from fastrnn import _files
from fastrnn._kernels.contract import Job
from fastrnn._version import __version__

# RuntimeError is for a user who has no home, and the last two for JSON of another form.
_UNUSABLE = (OSError, RuntimeError, ValueError, LookupError, TypeError)


def path() -> Path:
    return _files.cache_folder() / "routes.json"


def key(job: Job) -> str:
    """Names a job, alike for either layout, and with or without biases."""
    steps, rows, inputs, hidden, _ = job.sizes
    mode = "" if job.gradients else ",forward"
    return f"{job.cell.upper()},B={rows},T={steps},I={inputs},H={hidden}{mode},{job.precision}"


@functools.cache
def load(device: torch.device) -> dict[str, str]:
    """Returns the routes saved for this device and these versions, by `key`."""
    with contextlib.suppress(*_UNUSABLE):
        return dict(json.loads(path().read_bytes())[device_name(device)][versions(device)])
    return {}


def save(device: torch.device, routes: dict[Job, str]) -> None:
    """Adds routes to the file, and keeps those for other jobs, versions and devices."""
    load.cache_clear()
    name, own = device_name(device), load(device) | {key(job): routes[job] for job in routes}
    contents = {name: {versions(device): own}}
    with contextlib.suppress(*_UNUSABLE):
        before = dict(json.loads(path().read_bytes()))
        contents = before | {name: before.get(name, {}) | contents[name]}
    _files.write_whole(path(), (json.dumps(contents, indent=1) + "\n").encode())
    load.cache_clear()


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    model = platform.machine()
    with contextlib.suppress(OSError, IndexError):  # where Linux does not give one
        model = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    return f"{model} ({torch.backends.cpu.get_cpu_capability()})"


def versions(device: torch.device) -> str:
    found = f"fastrnn {__version__}, torch {torch.__version__}"
    if device.type == "cuda":
        found += f", CUDA {torch.version.cuda}"
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found += f", Triton {importlib.metadata.version('triton')}"
    return found
