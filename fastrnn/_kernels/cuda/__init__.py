"""The CUDA kernels of `csrc/cuda`. Each pass is one call, whose launches C++ enqueues.

`routes.py` says what runs, `passes.py` hands that to the launcher, and `programs.py` compiles it.
"""

import torch

from fastrnn._kernels import gpu
from fastrnn._kernels.contract import Job, Layout, dtype_refusal
from fastrnn._kernels.cuda import card
from fastrnn._kernels.cuda.arguments import Geometry
from fastrnn._kernels.cuda.route import Route
from fastrnn._kernels.cuda.routes import ROUTES


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    found = card.find(device)
    if isinstance(found, str):
        return found
    if dtype == torch.bfloat16 and not found.has_tf32_and_bfloat16:
        return f"expected torch.float32 or torch.float16 on sm_{found.arch}, found {dtype}"
    return dtype_refusal(dtype)


def routes_for(job: Job) -> list[Route]:
    geometry = Geometry(job)
    able = [route for route in ROUTES if route.serves(geometry)]
    return sorted(able, key=lambda route: not route.is_preferred(geometry))


def saved_layout(job: Job) -> Layout:
    geometry = Geometry(job)
    transposed = (geometry.padded_hidden, geometry.gate_lines), job.dtype
    weights: Layout = [transposed] if geometry.fits_on_chip else []
    return gpu.saved_layout(job, weights, geometry.saved_width)
