"""The counts of one workload, from its launches and their disassembly."""

import collections
from typing import NamedTuple

import torch

import fastrnn
from benchmarks.static import sass
from benchmarks.static.recording import Gpu, Launch, launches_on
from fastrnn._bench.workloads import Workload


class Counts(NamedTuple):
    launches: int  # torch's included; a call of cuBLAS is one
    blocks: int  # of the forward time loop's kernel
    step_instructions: int | None  # that one warp issues in a step, if that kernel is persistent
    instructions_per_mma: float | None  # in its inner loop, if it is tiled instead
    spills: int  # bytes, over all kernels


def record(workload: Workload, absent: Gpu, backend: str = "auto") -> list[Launch]:
    """One call of the module in tf32, with a state and `done`, and its backward."""
    cell, (rows, steps, inputs, hidden, layers) = workload.record, workload[1:6]
    layer = cell.build(fastrnn, inputs, hidden, layers, backend=backend)
    x = torch.empty(steps, rows, inputs, requires_grad=workload.backward)
    h, c = torch.empty(2, layers, rows, hidden)
    done, grad = torch.zeros(steps, rows, dtype=torch.bool), torch.empty(steps, rows, hidden)
    with launches_on(absent) as launches, torch.set_grad_enabled(workload.backward):
        out, _ = layer(x, (h, c) if cell.states == 2 else h, done=done)
        if workload.backward:
            torch.autograd.grad(out, [x, *layer.parameters()], grad)
    return launches


def count(workload: Workload, launches: list[Launch]) -> Counts:
    ours = collections.Counter((each.name, each.cubin) for each in launches if each.cubin)
    spills = sum(sass.resources(cubin)[name]["spilled"] for name, cubin in ours)
    loop = next(each for each in launches if each.cubin and each.name.endswith("_forward"))
    assert loop.cubin is not None
    kernel = sass.disassemble(loop.cubin, loop.name)
    is_persistent = ours[loop.name, loop.cubin] < workload.steps * workload.layers
    per_step = step_instructions(kernel, loop.trips) if is_persistent else None
    per_mma = None if is_persistent else instructions_per_mma(kernel)
    return Counts(len(launches), loop.blocks, per_step, per_mma, spills)


def step_instructions(kernel: sass.Loop, trips: tuple[int, ...] = ()) -> int:
    """A time loop is an outermost loop with a barrier. Of several, the longest counts."""
    return max(issued(loop, trips) for loop in kernel.inner if loop.count("BAR"))


def instructions_per_mma(kernel: sass.Loop) -> float | None:
    """Of several inner loops that multiply, the worst counts."""
    multiplying = [loop for loop in kernel.walk() if loop.count(*sass.MMA)]
    innermost = [loop for loop in multiplying if not any(i.count(*sass.MMA) for i in loop.inner)]
    return max(
        (round(len(loop.body) / loop.count(*sass.MMA), 1) for loop in innermost), default=None
    )


def issued(loop: sass.Loop, trips: tuple[int, ...]) -> int:
    """In one turn of a loop. Both sides of a branch count."""
    if loop.inner and not trips:
        raise ValueError("expected a number of trips for each loop within a step, found too few")
    repeated = sum(trips[0] * issued(each, trips[1:]) - len(each.body) for each in loop.inner)
    return len(loop.body) + repeated
