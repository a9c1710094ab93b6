"""The routes that `fastrnn bench --save` keeps for "auto".

The file holds the name of a route by device, by versions, and by job:

    {"NVIDIA L4": {"fastrnn 0.1.0, torch 2.7.1, ...": {"GRU,B=64,...,tf32": "cuda/row"}}}
"""

import contextlib
import functools
import importlib.metadata
import json
import platform
import re
from pathlib import Path
from typing import NamedTuple

import torch

from fastrnn import _files
from fastrnn._kernels.contract import Job
from fastrnn._ops import registry
from fastrnn._version import __version__

_Routes = dict[str, str]
_Contents = dict[str, dict[str, _Routes]]


class Saved(NamedTuple):
    routes: _Routes  # by `key`
    notice: str | None = None  # why there are none, though there is a file


def path() -> Path:
    return _files.cache_folder() / "routes.json"


def key(job: Job) -> str:
    """The same for either layout, and with or without biases."""
    steps, rows, inputs, hidden, _ = job.sizes
    mode = "" if job.gradients else ",forward"
    return f"{job.cell.upper()},B={rows},T={steps},I={inputs},H={hidden}{mode},{job.precision}"


@functools.cache
def load(device: torch.device) -> Saved:
    try:
        contents = _read()
    except (OSError, ValueError) as error:
        return Saved({}, ignoring(f"it cannot be read ({error})"))
    by_versions = contents.get(device_name(device)) if contents else None
    if not by_versions:
        return Saved({})
    if (now := versions(device)) not in by_versions:
        return Saved({}, ignoring(f"it is for {[*by_versions][-1]}, and this is {now}"))
    return Saved(by_versions[now])


def save(device: torch.device, routes: dict[Job, str]) -> None:
    """Keeps what the file has for other jobs, versions and devices, unless it is damaged."""
    try:
        contents = _read()
    except ValueError:
        contents = {}
    kept = contents.setdefault(device_name(device), {}).setdefault(versions(device), {})
    kept.update({key(job): name for job, name in routes.items()})
    _files.write_whole(path(), (json.dumps(contents, indent=1) + "\n").encode())
    load.cache_clear()


def ignoring(reason: str) -> str:
    return (
        f"fastrnn is ignoring the choice saved in {path()}: {reason}. Run `fastrnn bench --save` "
        "again, or delete that file"
    )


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


def _read() -> _Contents:
    try:
        text = path().read_bytes()
    except (FileNotFoundError, NotADirectoryError, RuntimeError):  # the last: the user has no home
        return {}
    contents: _Contents = json.loads(text)
    if not _is_sound(contents, depth=3):
        raise ValueError("expected routes by device, versions and shape")
    return contents


def _is_sound(value: object, depth: int) -> bool:
    if depth:
        return isinstance(value, dict) and all(_is_sound(v, depth - 1) for v in value.values())
    return isinstance(value, str) and value.partition("/")[0] in registry.WITH_KERNELS
