"""The C++ kernels of `csrc/cpu`, for float32 and 16 bits on the CPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastrnn import _native
from fastrnn._cells import CELLS
from fastrnn._kernels import contract, forks, openmp
from fastrnn._kernels.contract import Call, Gradients, Job, Layout, Results, Route, addresses

# As in csrc/cpu/problem.h.
FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

INSTRUCTION_SETS = _native.instruction_sets()
THREADED = openmp.lend_to_kernels()


def threads() -> int:
    """Returns the number of threads that a kernel may use."""
    return torch.get_num_threads() if THREADED and not forks.in_child else 1


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"expected tensors on the CPU, found them on {device}"
    return contract.dtype_refusal(dtype)


def saved_layout(job: Job) -> Layout:
    steps, rows, _, hidden, _ = job.sizes
    cell = CELLS[job.cell]
    values = (steps, rows, cell.slots + cell.states, hidden), torch.float32
    return [values, ((steps + 1, rows), torch.bool)]


def routes_for(job: Job) -> list[Route]:
    return [_Route(name) for name in INSTRUCTION_SETS]


class _Route(NamedTuple):
    """The time loop in one instruction set. `csrc/cpu/plan.h` shares its work among threads."""

    name: str

    def check_job(self, job: Job) -> None:
        return None

    def prepare(self, job: Job) -> "_CpuLauncher":
        return _CpuLauncher(job, INSTRUCTION_SETS.index(self.name))


class _CpuLauncher:
    def __init__(self, job: Job, index: int) -> None:
        self._instruction_set = index
        self._problem = (job.cell.encode(), FORMATS[job.dtype], *job.sizes[:4], job.batch_first)

    def forward(self, call: Call, results: Results, saved: list[Tensor]) -> None:
        layer = call.x, call.weight_ih, call.weight_hh, *(saved or (None, None))
        inputs = call.done, call.reset, call.bias_ih, call.bias_hh, call.h, call.c
        arrays = addresses(*layer, *inputs, *results)
        _native.cpu_forward(self._instruction_set, threads(), *self._problem, *arrays)

    def backward(
        self, call: Call, saved: list[Tensor], incoming: Results, grads: Gradients
    ) -> None:
        layer = call.x, call.weight_ih, call.weight_hh, *saved
        arrays = addresses(*layer, *incoming, *grads)
        _native.cpu_backward(self._instruction_set, threads(), *self._problem, *arrays)
