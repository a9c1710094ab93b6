"""The first kernel of a pass, which merges the masks, and rounds and pads the operands."""

import triton
import triton.language as tl

from fastrnn._kernels.triton.kernels.numerics import rounded
from fastrnn._kernels.triton.kernels.steps import RUN_TIME


@triton.jit
def pack_matrix(
    matrix, packed, block, lines, padded_lines,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, TF32: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    line, column = index // WIDTH, index % WIDTH
    found = tl.load(matrix + line * COLUMNS + column, (line < lines) & (column < COLUMNS), 0.0)
    tl.store(packed + index, rounded(found, TF32), line < padded_lines)


# A mask is often a slice of a buffer, whose alignment would change from call to call.
@triton.jit(do_not_specialize=[*RUN_TIME, "done", "reset", "has_done", "has_reset", "h_blocks"])
def pack(
    w_ih,  # [GATE_ROWS, INPUTS]
    w_hh,  # [GATE_ROWS, H]
    packed_ih,  # [LINES, IH_WIDTH]
    packed_hh,  # [LINES, HH_WIDTH]
    h_0,  # [B, H]
    packed_h,  # [B, HH_WIDTH]
    h_blocks,  # 0 if it is not to be packed
    done,  # [T * B]
    reset,  # [T * B]
    has_done, has_reset,  # if not, the mask is never read
    closed,  # [T + 1, B]: filled by the programs that are left over, if any
    steps, rows, step_stride, row_stride,
    GATE_ROWS: tl.constexpr, INPUTS: tl.constexpr, H: tl.constexpr,
    LINES: tl.constexpr, IH_WIDTH: tl.constexpr, HH_WIDTH: tl.constexpr,
    IH_BLOCKS: tl.constexpr, HH_BLOCKS: tl.constexpr, TF32: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    beyond = block - IH_BLOCKS - HH_BLOCKS
    if block < IH_BLOCKS:
        pack_matrix(w_ih, packed_ih, block, GATE_ROWS, LINES, INPUTS, IH_WIDTH, TF32, BLOCK)
    elif beyond < 0:
        pack_matrix(w_hh, packed_hh, block - IH_BLOCKS, GATE_ROWS, LINES, H, HH_WIDTH, TF32, BLOCK)
    elif beyond < h_blocks:
        pack_matrix(h_0, packed_h, beyond, rows, rows, H, HH_WIDTH, TF32, BLOCK)
    else:
        index = (beyond - h_blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        boundary, inside = index // rows, index // rows <= steps
        after = boundary * step_stride + index % rows * row_stride
        ended = tl.load(done + (after - step_stride), inside & (boundary > 0) & (has_done != 0), 0)
        starts = tl.load(reset + after, (boundary < steps) & (has_reset != 0), 0)
        tl.store(closed + index, ended | starts, inside)
