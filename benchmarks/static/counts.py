"""The counts of one workload, from its launches and their disassembly."""

from typing import NamedTuple

import torch

import fastrnn
from benchmarks.static import sass, teams
from benchmarks.static.recording import Gpu, Launch, launches_on
from fastrnn._bench.workloads import Workload


class Counts(NamedTuple):
    """A count is no time: it shows neither waits for memory nor the cost of a launch.

    The counts of a step are those of the first layer. A field is None where it does not apply.
    """

    launches: int  # in one call and its backward, torch's included; a call of cuBLAS is one
    blocks: int  # of the forward time loop's kernel
    # That one warp issues in a step of a kernel with a time loop. Both sides of a branch count.
    step_instructions: int | None
    instructions_per_mma: float | None  # in the product's loop, without the cell, if it has tiles
    spills: int  # bytes, over all kernels
    backward_step_instructions: int | None
    backward_instructions_per_mma: float | None
    step_bytes: int | None  # the operands that a team's step moves through L2
    backward_step_bytes: int | None
    shared_bytes: int  # the most that a block of any kernel takes


class _Step(NamedTuple):
    instructions: int | None = None
    per_mma: float | None = None
    operand_bytes: int | None = None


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
    ours = {(each.name, each.cubin): each for each in launches if each.cubin}
    used = {key: sass.resources(key[1])[key[0]] for key in ours}
    forward, backward = (_step(workload, launches, way) for way in ("_forward", "_backward"))
    return Counts(
        len(launches),
        next(each.blocks for each in launches if each.name.endswith("_forward")),
        forward.instructions,
        forward.per_mma,
        sum(each["spilled"] for each in used.values()),
        backward.instructions,
        backward.per_mma,
        forward.operand_bytes,
        backward.operand_bytes,
        max(used[key]["static_shared"] + each.shared_bytes for key, each in ours.items()),
    )


def _step(workload: Workload, launches: list[Launch], direction: str) -> _Step:
    loops = [each for each in launches if each.cubin and each.name.endswith(direction)]
    if not loops:
        return _Step()
    first = loops[0 if direction == "_forward" else -1]
    kernel = sass.disassemble(first.cubin or b"", first.name)
    if first.name.startswith("team_"):
        return _Step(
            teams.step_instructions(kernel, first),
            teams.instructions_per_mma(kernel),
            teams.operand_bytes(first, workload.record.gates),
        )
    if len(loops) >= workload.steps * workload.layers:
        return _Step(per_mma=instructions_per_mma(kernel))
    # Triton's streamed loops go round as often as `trips` says only in forward.
    knows_trips = direction == "_forward" or not any(loop.inner for loop in kernel.inner)
    return _Step(step_instructions(kernel, first.trips) if knows_trips else None)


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
