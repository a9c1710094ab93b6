"""The C++ scans of `csrc/cpu/scan.h`."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastrnn import _native
from fastrnn._kernels import cpu
from fastrnn._kernels.contract import Job, addresses
from fastrnn._kernels.scan.contract import SCANS, Saved, ScanCall


def routes_for(job: Job) -> list["_Route"]:
    if SCANS[job.cell].projects and job.dtype != torch.float32:
        return []
    return [_Route(name) for name in cpu.INSTRUCTION_SETS]


class _Route(NamedTuple):
    """The scans in one instruction set."""

    name: str

    def check_job(self, job: Job) -> None:
        return None

    def prepare(self, job: Job) -> "_Launcher":
        return _Launcher(job, cpu.INSTRUCTION_SETS.index(self.name))


class _Launcher:
    def __init__(self, job: Job, instruction_set: int) -> None:
        steps, rows, _, width, _ = job.sizes
        self._set, kind = instruction_set, list(SCANS).index(job.cell)
        self._problem = kind, cpu.FORMATS[job.dtype], steps, rows, width, job.batch_first

    def forward(self, call: ScanCall, saved: Saved, *results: Tensor) -> None:
        arrays = addresses(call.a, call.b, call.h, *saved, call.done, call.reset, *results)
        _native.cpu_scan_forward(self._set, cpu.threads(), *self._problem, *arrays)

    def backward(self, call: ScanCall, saved: Saved, *grads: Tensor | None) -> None:
        arrays = addresses(call.a, call.b, call.h, *saved, *grads)
        _native.cpu_scan_backward(self._set, cpu.threads(), *self._problem, *arrays)
