"""Counts a step of the teams' kernels, whose loops go through a team's rows a tile at a time."""

import itertools

from benchmarks.static import sass
from benchmarks.static.recording import Launch
from fastrnn._kernels.cuda.arguments import FLOAT_BYTES


def step_instructions(kernel: sass.Loop, launch: Launch) -> int:
    """Counts what one warp issues in a step: each tile in full, and a single poll."""
    time_loop = _time_loop(kernel)
    tile_loop = next((loop for loop in time_loop.inner if loop.count("BAR")), time_loop)
    tiles = launch.sizes["team_rows"] // launch.sizes["ROWS"]
    return len(time_loop.body) + (tiles - 1) * len(tile_loop.body)


def instructions_per_mma(kernel: sass.Loop) -> float | None:
    """Counts the stretch between two barriers that has the most `mma`s."""
    stretches = itertools.groupby(_time_loop(kernel).body, lambda each: each.opcode == "BAR")
    loops = [sass.Loop(list(stretch), []) for _, stretch in stretches]
    most = max(loops, key=lambda loop: loop.count(*sass.MMA))
    return round(len(most.body) / most.count(*sass.MMA), 1) if most.count(*sass.MMA) else None


def operand_bytes(launch: Launch, gates: int) -> int:
    """Counts the bytes that all blocks move through L2 for one step's products.

    Forward, each member loads its rows of h and x. Backward, each stores its partial gradients of
    h, and the members load them all once. A launch for each step loads the weights too. Where the
    input's products are made beforehand, their operands count as well.
    """
    size, hidden = launch.sizes, launch.sizes["hidden"]
    if launch.name == "team_backward":
        depth = hidden
        rows = size["rows"] * size["team_size"] * (size["HIDDEN"] + hidden) * FLOAT_BYTES
    else:
        depth = hidden + size["inputs"] * (size["HOLDS_BOTH"] or size["steps"] == 1)
        rows = size["rows"] * size["team_size"] * (size["inputs"] + hidden) * FLOAT_BYTES
    weights = size["teams"] * gates * hidden * depth * FLOAT_BYTES
    return rows if launch.cooperative else rows + weights


def _time_loop(kernel: sass.Loop) -> sass.Loop:
    (loop,) = (each for each in kernel.inner if each.count("MEMBAR"))
    return loop
