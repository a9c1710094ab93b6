"""What a saved result keeps of its machine: `fastrnn check`'s lines, the commit and frameworks."""

import contextlib
import datetime
import importlib.metadata
import os
import subprocess

from fastrnn._cli import machine


def describe(device: str, package_paths: list[str]) -> dict[str, object]:
    """Describes the machine, the commit and the packages. Only a GPU's has the key "gpu"."""
    found: dict[str, object] = {name.lower(): value for name, value in machine.describe().items()}
    if device != "cuda":
        del found["gpu"]
    found |= {"date": datetime.date.today().isoformat(), "cores": os.cpu_count(), "commit": None}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty"]
        found["commit"] = subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL
        ).strip()
    found["environment"] = {
        k: v for k, v in os.environ.items() if k.startswith(("OMP_", "MALLOC_"))
    }
    return found | packages(package_paths)


def packages(paths: list[str]) -> dict[str, str | None]:
    """Returns the frameworks' versions, without importing them."""
    found = {}
    for package in ("torch", "torchrl", "skrl", "rsl_rl_lib", "rl_games", "sb3_contrib"):
        installed = importlib.metadata.distributions(name=package, path=paths)
        found[package] = next((distribution.version for distribution in installed), None)
    return found
