"""Runs Python in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def python(*arguments, cwd=ROOT, status=0, executable=sys.executable, **environment):
    """Asserts the exit status. Triton is not interpreted unless `environment` says so."""
    environment = {"TRITON_INTERPRET": "0"} | environment
    process = subprocess.run(
        [executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
    )
    assert process.returncode == status, process.stdout[-4000:] + process.stderr[-4000:]
    return process


def preloading(sanitizer):
    """`LD_PRELOAD` for one of g++'s sanitizers, which must find the C++ library there already."""
    paths = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (sanitizer, "libstdc++.so")
    )
    return " ".join(paths)
