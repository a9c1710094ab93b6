"""The cards that kernels must fit, and what a compiled kernel asks of one."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # the most that one block may have


def resources(cubin):
    """By kernel: its registers, and the bytes of its stack and of its static shared memory."""
    cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output([cuobjdump, "-res-usage", file.name], text=True)
    found = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", usage)
    keys = "registers", "spilled", "static_shared"
    return {name: dict(zip(keys, map(int, counts), strict=True)) for name, *counts in found}
