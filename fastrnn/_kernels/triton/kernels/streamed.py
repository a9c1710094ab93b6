"""Time loops for any H: weights and state pass through the chip a tile at a time.

The grid's first axis splits the rows, and its second the hidden units. With one program for all
units, a launch runs the whole sequence. With several, each needs what the others store, so a
launch runs one step. Other arguments are as in `resident`.
"""

import triton
import triton.language as tl

from fastrnn._kernels.triton.kernels.numerics import (
    dot,
    get,
    get_columns,
    put,
    rounded,
    run_time_range,
)
from fastrnn._kernels.triton.kernels.steps import (
    HAS_GRADS,
    RUN_TIME,
    add_products,
    block_of_rows,
    get_biases,
    get_gates,
    get_weights,
    is_open,
    put_initial_grads,
    put_state,
    step_backward,
    step_forward,
)


@triton.jit(do_not_specialize=[*RUN_TIME, "has_bias", "save", "begin", "end", "depth"])
def streamed_forward(
    slots, b_hh, has_bias, h_0, carry_0, out, h_n, c_n, saved_h, saved_c, save,
    w_hh, closed, steps, rows, step_stride, row_stride,
    operands,  # [2, B, WIDTH]: h, packed as the weights are, for even steps and for odd ones
    carries,  # [B, H] float32: the carry, between steps
    begin, end,  # the steps to run
    depth,  # H again
    CELL: tl.constexpr, GATES: tl.constexpr, SLOTS: tl.constexpr, STATES: tl.constexpr,
    CARRIES: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr, TF32: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_UNITS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    row = block_of_rows(BLOCK_ROWS)
    zeros = tl.zeros((BLOCK_ROWS, BLOCK_UNITS), tl.float32)
    step = begin
    while step < end:
        at = row * row_stride + step.to(tl.int64) * step_stride
        # Every load of the state is masked by `keep`, which is how a reset gives zeros.
        keep = is_open(closed, step, row, rows)
        entering = tl.where(step == 0, h_0 + row * H, out + (at - step_stride) * H)
        parity = (step % 2).to(tl.int64)
        packed = operands + (parity * rows + row) * WIDTH
        tile = tl.program_id(1)
        while tile * BLOCK_UNITS < H:
            unit = (tile * BLOCK_UNITS + tl.arange(0, BLOCK_UNITS))[None, :]
            h0, h1, h2, h3 = get_biases(b_hh, has_bias, unit, zeros, H, GATES)
            # One pointer that advances, and fixed offsets from it, take the fewest registers.
            corner = w_hh + tile.to(tl.int64) * (BLOCK_UNITS * WIDTH)
            offsets = (
                tl.arange(0, BLOCK_UNITS)[None, :] * WIDTH + tl.arange(0, BLOCK_DEPTH)[:, None]
            )
            for first in run_time_range(0, depth, BLOCK_DEPTH):
                k = first + tl.arange(0, BLOCK_DEPTH)
                part = tl.load(packed + k[None, :], keep, other=0.0)
                w0, w1, w2, w3 = get_weights(corner + offsets, H, WIDTH, GATES)
                corner += BLOCK_DEPTH
                h0, h1, h2, h3 = add_products(part, w0, w1, w2, w3, h0, h1, h2, h3, GATES, TF32)

            mask, kept, state = (row < rows) & (unit < H), keep & (unit < H), row * H + unit
            x0, x1, x2, x3 = get_gates(slots + at * (SLOTS * H) + unit, mask, H, GATES)
            h = get(entering + unit, kept & (save != 0))
            carry = zeros
            if CARRIES:
                carry = get(carry_0 + state, kept & (step == 0))
                carry += get(carries + state, kept & (step > 0))
            h, carry = step_forward(
                x0, x1, x2, x3, h0, h1, h2, h3, h, carry, slots, saved_h, saved_c, out, save,
                at, unit, mask, CELL, SLOTS, STATES, H,
            )  # fmt: skip
            if step + 1 < steps:
                if CARRIES:
                    tl.store(carries + state, carry, mask)
                leaving = operands + ((1 - parity) * rows + row) * WIDTH + unit
                put(leaving, rounded(tl.where(unit < H, h, 0.0), TF32), row < rows)
            else:
                last = is_open(closed, steps, row, rows)
                h, carry = tl.where(last, h, 0.0), tl.where(last, carry, 0.0)
                put_state(h_n, c_n, h, carry, state, mask, STATES)
            tile += tl.num_programs(1)
        tl.debug_barrier()  # the next step loads what this one has stored
        step += 1


@triton.jit(do_not_specialize=[*RUN_TIME, *HAS_GRADS, "begin", "end", "depth"])
def streamed_backward(
    slots, saved_carry, grad_out, grad_h_n, grad_c_n, has_grad_out, has_grad_h, has_grad_c,
    grad_from_x, grad_from_h, grad_h_0, grad_c_0,
    w_hh, closed, steps, rows, step_stride, row_stride,
    carries,  # [B, H] float32: the carry's gradient, between steps
    begin, end,  # the boundaries to cross, last first; after each comes the step before it
    depth,  # G * H again
    CELL: tl.constexpr, GATES: tl.constexpr, SLOTS: tl.constexpr, STATES: tl.constexpr,
    CARRIES: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr, TF32: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_UNITS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    row = block_of_rows(BLOCK_ROWS)
    boundary = end - 1
    while boundary >= begin:
        after = row * row_stride + boundary.to(tl.int64) * step_stride
        keep = is_open(closed, boundary, row, rows)
        tile = tl.program_id(1)
        while tile * BLOCK_UNITS < H:
            unit = (tile * BLOCK_UNITS + tl.arange(0, BLOCK_UNITS))[None, :]
            mask, kept, state = (row < rows) & (unit < H), keep & (unit < H), row * H + unit
            if boundary == steps:
                grad_h = get(grad_h_n + state, kept & (has_grad_h != 0))
                grad_carry = get(grad_c_n + state, kept & (has_grad_c != 0))
            else:
                grad_h = tl.zeros((BLOCK_ROWS, BLOCK_UNITS), tl.float32)
                gates = grad_from_h + after * (GATES * H)
                corner, offsets = w_hh, tl.arange(0, BLOCK_DEPTH)[:, None] * WIDTH + unit
                for first in run_time_range(0, depth, BLOCK_DEPTH):
                    k = first + tl.arange(0, BLOCK_DEPTH)
                    part = get_columns(gates, keep, k, GATES * H, BLOCK_DEPTH)
                    grad_h = dot(part, tl.load(corner + offsets), grad_h, TF32)
                    corner += BLOCK_DEPTH * WIDTH
                grad_carry = tl.zeros((BLOCK_ROWS, BLOCK_UNITS), tl.float32)
                if CARRIES:
                    grad_carry = get(carries + state, kept)

            if boundary == 0:
                put_initial_grads(grad_h_0, grad_c_0, grad_h, grad_carry, state, mask, STATES)
            else:
                passed_on, _, _, _, _ = step_backward(
                    grad_h, grad_carry, slots, saved_carry, grad_out, has_grad_out, grad_from_x,
                    grad_from_h, after - step_stride, unit, mask, CELL, GATES, SLOTS, H, TF32,
                )  # fmt: skip
                if CARRIES:
                    tl.debug_barrier()  # other warps may still be loading what this overwrites
                    tl.store(carries + state, passed_on, mask)
            tile += tl.num_programs(1)
        tl.debug_barrier()  # the next boundary loads these gradients
        boundary -= 1
