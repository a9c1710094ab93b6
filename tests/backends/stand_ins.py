"""Routes that act as a GPU's do, over the CPU kernels, with any fault that a test plants."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from unittest import mock

import torch

from fastrnn._kernels import cpu
from fastrnn._kernels.contract import Job, Sizes
from fastrnn._ops import choice

CHECKED_ROWS = 19


def job(device, precision="float32", cell="gru", steps=3, inputs=4, hidden=6):
    dtype = getattr(torch, precision, torch.float32)
    sizes = Sizes.of(cell, steps, CHECKED_ROWS, inputs, hidden)
    return Job(cell, False, sizes, device, dtype, precision, gradients=True, bias=True)


@dataclasses.dataclass
class StandIn:
    """`fault` is called after each pass, with its name, its job, and the tensors that it filled."""

    name: str
    fault: Callable = lambda stage, job, filled: None
    serves: Callable = lambda job: True
    passes: list = dataclasses.field(default_factory=list)  # those that ended, but for checks

    def check_job(self, job):
        return job._replace(sizes=job.sizes._replace(steps=3, rows=CHECKED_ROWS))

    def prepare(self, job):
        self.fault("prepare", job, None)
        real = cpu.routes_for(job)[0].prepare(job._replace(precision="float32"))

        def ended(stage, filled):
            self.fault(stage, job, filled)
            if job.sizes.rows != CHECKED_ROWS:
                self.passes.append((stage, job.precision))

        def forward(call, results, saved):
            real.forward(call, results, saved)
            ended("forward", results)

        def backward(call, saved, incoming, grads):
            real.backward(call, saved, incoming, grads)
            ended("backward", grads)

        return mock.Mock(forward=forward, backward=backward)


@contextlib.contextmanager
def installed(**routes):
    """Gives each named backend these routes, and has "auto" try those backends on the CPU."""

    def load(name, real=choice.load):
        if name not in routes:
            return real(name)
        return mock.Mock(
            refusal=lambda device, dtype: None if dtype == torch.float32 else "float32 only",
            routes_for=lambda job: [route for route in routes[name] if route.serves(job)],
            saved_layout=cpu.saved_layout,
        )

    with mock.patch.object(choice, "load", load), mock.patch.dict(choice._PREFERRED, cpu=routes):
        yield


@contextlib.contextmanager
def warnings_of_ours():
    ours = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield ours
    ours += [str(w.message) for w in caught if str(w.message).startswith("fastrnn")]


@contextlib.contextmanager
def one_warning(message):
    with warnings_of_ours() as ours:
        yield
    assert len(ours) == 1, ours
    assert message in ours[0]
