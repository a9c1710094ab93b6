"""The CUDA scans of `csrc/cuda/kernels/scan.cu`."""

import struct
from typing import cast

from torch import Tensor

from fastrnn import _native
from fastrnn._kernels.contract import Job, addresses
from fastrnn._kernels.cuda import card, programs
from fastrnn._kernels.cuda.programs import Kernel, Program
from fastrnn._kernels.gpu import ceil_div
from fastrnn._kernels.scan.contract import SCANS, Saved, ScanCall, resized, strides

_THREADS, _LEG = 256, 8  # as in scan.cu
_MOST_RUNNERS = _THREADS // 32
_FULL = 1024  # threads on a multiprocessor, whose loads are enough to keep its memory busy


def routes_for(job: Job) -> list["_Relay"]:
    return [] if SCANS[job.cell].projects else [_Relay()]


def kernels(job: Job) -> list[Kernel]:
    """Returns the forward kernel and the backward kernel."""
    program = Program("scan", job.cell, job.precision)
    return [Kernel(program, f"scan_{way}", _THREADS) for way in ("forward", "backward")]


class _Relay:
    name = "relay"

    def check_job(self, job: Job) -> Job:
        """Picks sizes that give every warp some steps, and the first warp a second turn."""
        return resized(job, steps=_MOST_RUNNERS * _LEG + 3, rows=3, width=14)

    def prepare(self, job: Job) -> "_Launcher":
        return _Launcher(job, cast(card.Card, card.find(job.device)))


class _Launcher:
    def __init__(self, job: Job, its_card: card.Card) -> None:
        steps, rows, _, width, _ = job.sizes
        most = min(_MOST_RUNNERS, ceil_div(steps, _LEG))
        runners = 1
        while runners < most and rows * width * runners < _FULL * its_card.multiprocessors:
            runners *= 2
        self._card, self._sizes = its_card, (steps, rows, width, *strides(job), runners)
        blocks, context = ceil_div(rows * width * runners, _THREADS), programs.context(its_card)
        self._forward, self._backward = (
            _native.cuda_pass(
                context, (programs.function(its_card, k), blocks, _THREADS, 0, 0, 0, 0)
            )
            for k in kernels(job)
        )

    def forward(self, call: ScanCall, saved: Saved, *results: Tensor) -> None:
        self._enqueue(
            self._forward, call.a, call.b, call.h, *saved, call.done, call.reset, *results
        )

    def backward(self, call: ScanCall, saved: Saved, *grads: Tensor | None) -> None:
        self._enqueue(self._backward, call.a, call.b, call.h, *saved, *grads)

    def _enqueue(self, launch: object, *arrays: Tensor | None) -> None:
        arguments = struct.pack(f"6i{len(arrays)}P", *self._sizes, *addresses(*arrays))
        _native.cuda_enqueue(launch, self._card.stream(), 0, arguments)
