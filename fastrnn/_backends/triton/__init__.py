"""The Triton backend, for float32, float16 and bfloat16 on an NVIDIA GPU.

`loops.py` has the routes, `passes.py` what runs around their loops, and `kernels/` the kernels.
"""

import torch

from fastrnn._backends import gpu
from fastrnn._backends.contract import Job, Layout
from fastrnn._backends.triton import packing, toolchain
from fastrnn._backends.triton.kernels.numerics import INTERPRETED
from fastrnn._backends.triton.loops import ROUTES, Route


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    reason = None if INTERPRETED and device.type == "cpu" else toolchain.refusal(device)
    return reason or gpu.dtype_refusal(dtype)


def routes(job: Job) -> list[Route]:
    able = [route for route in ROUTES if route.serves(job)]
    return sorted(able, key=lambda route: not route.is_preferred(job))


def saved_layout(job: Job) -> Layout:
    return gpu.saved_layout(job, packing.layout(job) if packing.is_saved(job) else [])
