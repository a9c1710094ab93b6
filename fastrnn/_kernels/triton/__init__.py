"""The Triton backend, for float32, float16 and bfloat16 on an NVIDIA GPU.

`routes.py` has the routes, `passes.py` what runs around their loops, and `kernels/` the kernels.
"""

import torch

from fastrnn._kernels import gpu
from fastrnn._kernels.contract import Job, Layout, dtype_refusal
from fastrnn._kernels.triton import packing, toolchain
from fastrnn._kernels.triton.kernels.numerics import INTERPRETED
from fastrnn._kernels.triton.routes import ROUTES, Route


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    reason = None if INTERPRETED and device.type == "cpu" else toolchain.refusal(device)
    return reason or dtype_refusal(dtype)


def routes_for(job: Job) -> list[Route]:
    able = [route for route in ROUTES if route.serves(job)]
    return sorted(able, key=lambda route: not route.is_preferred(job))


def saved_layout(job: Job) -> Layout:
    return gpu.saved_layout(job, packing.layout(job) if packing.is_saved(job) else [])
