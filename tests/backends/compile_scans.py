"""Compiles what the scans would launch on a GPU that is not here.

    python -m tests.backends.compile_scans BACKEND ARCH DTYPE...

Prints one JSON line for each launch of each scan, forward and backward.
"""

import json
import sys

import torch

from benchmarks.static import sass
from benchmarks.static.recording import Gpu, launches_on
from fastrnn._kernels.scan.contract import SCANS, scan_job
from fastrnn._ops import scan, scan_check

ON_A_GPU = {name: kind for name, kind in SCANS.items() if not kind.projects}


def launches(backend, arch, kind, dtype):
    call, incoming = scan_check.draw(scan_job(kind, 20, 3, 6, torch.device("cpu"), dtype))
    inputs = [tensor.requires_grad_() for tensor in (call.a, call.b, call.h)]
    with launches_on(Gpu(arch, 128)) as found:
        torch.autograd.grad(scan.run(backend, call), inputs, incoming)
    return found


def main(backend, arch, *dtypes):
    for kind in ON_A_GPU:
        for dtype in dtypes:
            for launch in launches(backend, int(arch), kind, getattr(torch, dtype)):
                used = sass.resources(launch.cubin)[launch.name] if launch.cubin else {}
                print(json.dumps({"scan": kind, "dtype": dtype, "kernel": launch.name, **used}))


if __name__ == "__main__":
    main(*sys.argv[1:])
