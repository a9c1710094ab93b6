"""Jobs for the CUDA backend, and the kernels that they reach."""

import contextlib
import itertools
from unittest import mock

import torch

from fastrnn._kernels.contract import Job, Sizes
from fastrnn._kernels.cuda import arguments, card, programs
from fastrnn._kernels.cuda.routes import ROUTES
from fastrnn._kernels.cuda.schedule import Launch, Needs

PRECISIONS = ("float32", "tf32", "float16", "bfloat16")


def job(cell, rows, steps, inputs, hidden, precision="tf32", gradients=True):
    sizes, dtype = Sizes.of(cell, steps, rows, inputs, hidden), getattr(torch, precision, None)
    device = torch.device("cpu")
    return Job(cell, False, sizes, device, dtype or torch.float32, precision, gradients, True)


@contextlib.contextmanager
def absent_card(arch, multiprocessors=128):
    """For choosing routes and listing their kernels."""
    absent = card.Card(0, arch, multiprocessors, None)
    with mock.patch.object(card, "find", lambda device: absent):  # noqa: PT008
        yield


def kernels(route, job):
    problem = arguments.Geometry(job)
    with mock.patch.object(programs, "blocks_at_once", lambda *kernel: 1):  # noqa: PT008
        launches = route.forward(problem).launches
        if job.gradients:
            launches += route.backward(problem, Needs(True, True, True)).launches
    return {launch.kernel for launch in launches if isinstance(launch, Launch)}


def fullest_kernels(arch, cell, precision):
    """Every kernel but the teams', of which there are hundreds. Of those it keeps, for each shape
    and alignment, the ones that no other exceeds in both the input's depth and the state's."""
    sizes = [(32 * i - ragged) for i in range(1, 33) for ragged in (0, 1)]
    shapes = itertools.product((2, 30, 100, 4096), sizes, sizes)
    shapes = [
        (rows, i, h)
        for rows, i, h in shapes
        if i % 2 == h % 2 and (h <= 256 or h % 128 in (0, 127))
    ]
    with absent_card(arch):
        pairs = itertools.product(ROUTES, (job(cell, b, 2, i, h, precision) for b, i, h in shapes))
        served = [(route, each) for route, each in pairs if route.serves(arguments.Geometry(each))]
        found = {kernel for pair in served for kernel in kernels(*pair)}
    return sorted(kernel for kernel in found if not any(_exceeds(k, kernel) for k in found))


def _exceeds(kernel, other):
    if kernel == other or kernel.name != other.name or "LINES" not in dict(other.program.constants):
        return False
    pairs = zip(kernel.program.constants, other.program.constants, strict=True)
    grows = ("INPUT_SLABS", "HIDDEN_SLABS", "HIDDEN")
    return all(a >= b if name in grows else a == b for (name, a), (_, b) in pairs)
