"""Jobs for the CUDA backend, and the kernels that they reach."""

import itertools

import torch

from fastrnn._kernels.contract import Job, Sizes
from fastrnn._kernels.cuda import arguments
from fastrnn._kernels.cuda.routes import ROUTES
from fastrnn._kernels.cuda.schedule import Launch, Needs

PRECISIONS = ("float32", "tf32", "float16", "bfloat16")


def job(cell, rows, steps, inputs, hidden, precision="tf32", gradients=True):
    sizes, dtype = Sizes.of(cell, steps, rows, inputs, hidden), getattr(torch, precision, None)
    device = torch.device("cpu")
    return Job(cell, False, sizes, device, dtype or torch.float32, precision, gradients, True)


def kernels(route, job):
    problem = arguments.Geometry(job)
    launches = route.forward(problem).launches
    if job.gradients:
        launches += route.backward(problem, Needs(True, True, True)).launches
    return {launch.kernel for launch in launches if isinstance(launch, Launch)}


def every_kernel(cell, precision, least_hidden=1):
    jobs = [job(cell, 2, 2, 1, hidden, precision) for hidden in range(least_hidden, 300)]
    pairs = itertools.product(ROUTES, jobs)
    served = [(route, each) for route, each in pairs if route.serves(arguments.Geometry(each))]
    return sorted({kernel for pair in served for kernel in kernels(*pair)})
