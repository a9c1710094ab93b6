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
    """Every kernel, but of the teams' hundreds only the deepest of each shape and alignment."""
    hiddens = [*range(32, 257, 32), 512, 1024]
    sizes = itertools.product((2, 30, 100, 4096), hiddens, range(32, 1025, 32))
    fullest = {}
    with absent_card(arch):
        for (rows, hidden, inputs), ragged in itertools.product(sizes, ((0, 0), (1, 0), (1, 1))):
            each = job(cell, rows, 2, inputs - ragged[0], hidden - ragged[1], precision)
            able = [route for route in ROUTES if route.serves(arguments.Geometry(each))]
            for kernel in set().union(*(kernels(route, each) for route in able)):
                constants = dict(kernel.program.constants)
                names = ("HIDDEN", "HIDDEN_SLABS", "INPUT_SLABS") if "LINES" in constants else ()
                depths = [constants.pop(name, 0) for name in names]
                kind = kernel.name, *constants.items()
                fullest[kind] = max(fullest.get(kind, ([], kernel)), (depths, kernel))
    return [kernel for _, kernel in fullest.values()]
