"""Launch settings, by rule: autotuning would break graph capture, and results would not repeat.

Every setting fits the 99 KiB of shared memory that an RTX card gives a block, except where
`has_large_shared_memory` says otherwise.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastrnn._backends.contract import Sizes

FEW_ROWS = 32  # up to here a step takes the smallest tile
# Up to here one program serves all units of its rows, and the sequence is one launch. Beyond it,
# re-reading every weight in every program costs more than launching each step (an estimate).
_ONE_LAUNCH_UP_TO = 256
# Programs that keep every multiprocessor of a large card busy.
_ENOUGH_PROGRAMS = 256
# Left to choose, ptxas spills a few registers to fit one more block on a multiprocessor.
_LOOP = {"num_stages": 3, "maxnreg": 255}


class Loop(NamedTuple):
    """How to launch a time loop."""

    resident: bool
    unit_programs: int  # more than one means a launch for each step
    settings: dict[str, int]


def has_large_shared_memory(x: Tensor) -> bool:
    """True of an A100 (163 KiB a block) and an H100 (227 KiB)."""
    return x.is_cuda and torch.cuda.get_device_capability(x.device) in ((8, 0), (9, 0))


def loop(sizes: Sizes, x: Tensor, tf32: bool, backward: bool = False) -> Loop:
    half = x.dtype != torch.float32
    tensor_cores = half or tf32
    largest_resident = 128 if half and has_large_shared_memory(x) else 64
    if tensor_cores and sizes.hidden <= largest_resident:
        units = max(32, 1 << (sizes.hidden - 1).bit_length())
        warps = 4 if units == 32 else 8
        return Loop(True, 1, {"BLOCK_ROWS": 16, "BLOCK_UNITS": units, "num_warps": warps} | _LOOP)

    # Triton puts all warps along the rows, 16 to a warp, unless a tile is wider than it is high.
    one_launch = sizes.hidden <= _ONE_LAUNCH_UP_TO and sizes.steps > 1
    aligned = sizes.hidden % 8 == 0  # narrow loads hold more addresses, so a large tile spills
    # In 16 bits Triton 3.1 and 3.6 spill at a depth of 32, and 3.1 with 8 warps on backward's tile.
    deep = 64 if half and (aligned or backward) else 32
    if not tensor_cores:
        rows, units, depth, warps = 16, 32, 16, 8
    elif sizes.rows <= FEW_ROWS and not one_launch:
        rows, units, depth, warps = 16, 32, 32, 4
    elif one_launch or not aligned:
        rows, units, depth, warps = 16, 64, deep, 4 if half and aligned and backward else 8
    else:
        rows, units, depth, warps = 32, 64, deep, 8
    settings = {"BLOCK_ROWS": rows, "BLOCK_UNITS": units, "BLOCK_DEPTH": depth, "num_warps": warps}
    settings |= _LOOP
    # With a third stage these forwards spill: in 16 bits on Triton 3.6, and in tf32 on 3.1.
    crowded = (rows == 32 and sizes.gates == 3) if half else (tf32 and not aligned)
    if crowded and not backward:
        settings["num_stages"] = 2
    return Loop(False, 1 if one_launch else -(-sizes.hidden // units), settings)


def gemm(sizes: Sizes, x: Tensor, tf32: bool) -> dict[str, int]:
    tensor_cores = tf32 or x.dtype != torch.float32
    large = tensor_cores and min(sizes.inputs, sizes.hidden) > 128
    tile = 128 if large else 64
    settings = {"BLOCK_M": tile, "BLOCK_N": tile, "BLOCK_K": 32 if tensor_cores else 16}
    # As for the loops. 168 leaves room for three small blocks, but true float32 would spill.
    registers = 168 if tensor_cores and not large else 255
    return settings | {"num_warps": 8 if large else 4, "num_stages": 3, "maxnreg": registers}


def split_span(positions: int, tiles: int) -> int:
    """How many positions one program sums for the weights' gradient.

    That gradient has few tiles and a long sum, so the sum is split to fill the card. A floor keeps
    the partial results small, and a ceiling the rounding error of one sum.
    """
    span = -(-positions * tiles // _ENOUGH_PROGRAMS)
    return -(-min(max(span, 128), 1 << 16) // 32) * 32
