"""The CUDA kernels of `csrc/cuda`. Each pass is one call, whose launches C++ enqueues.

`loops.py` says what runs, `passes.py` hands that to the launcher, and `programs.py` compiles it.
"""

from typing import cast

import torch

from fastrnn._kernels import gpu
from fastrnn._kernels.contract import Job, Layout
from fastrnn._kernels.cuda import card
from fastrnn._kernels.cuda.arguments import Problem
from fastrnn._kernels.cuda.loops import ROUTES
from fastrnn._kernels.cuda.route import Route


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    found = card.find(device)
    return found if isinstance(found, str) else gpu.dtype_refusal(dtype)


def routes(job: Job) -> list[Route]:
    problem, its_card = Problem(job), cast(card.Card, card.find(job.device))
    able = [route for route in ROUTES if route.serves(problem)]
    return sorted(able, key=lambda route: not route.is_preferred(problem, its_card))


def saved_layout(job: Job) -> Layout:
    problem = Problem(job)
    transposed = (problem.padded_hidden, problem.gate_lines), job.dtype
    return gpu.saved_layout(job, [transposed] if problem.fits_on_chip else [])
