"""Time loops for small H: a program keeps its rows' state and all recurrent weights on chip."""

import triton
import triton.language as tl
from torch.torch_version import TorchVersion

from fastrnn._kernels.triton.kernels.numerics import dot, get, narrow, rounded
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

# Triton 3.6 moves backward's weights from shared memory to registers, and then spills if they
# fill half of them. A barrier in the loop stops the move. 3.8 spills only at a ragged H.
_SPILLS_WEIGHTS = tl.constexpr(TorchVersion(triton.__version__) < (3, 8))


@triton.jit(do_not_specialize=[*RUN_TIME, "has_bias", "save"])
def resident_forward(
    slots,  # [T * B, SLOTS * H] float32: the input's products, then the slots if `save`
    b_hh,  # [G * H]
    has_bias,  # if not, it is never read
    h_0,  # [B, H]
    carry_0,  # [B, H]
    out,  # [T * B, H]
    h_n,  # [B, H]
    c_n,  # [B, H]
    saved_h,  # [T * B, H]: the h that entered each step, after any reset
    saved_c,  # [T * B, H] float32: likewise
    save,
    w_hh,  # [G * H, WIDTH], packed
    closed,  # [T + 1, B]
    steps, rows, step_stride, row_stride,
    CELL: tl.constexpr, GATES: tl.constexpr, SLOTS: tl.constexpr, STATES: tl.constexpr,
    CARRIES: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr, TF32: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_UNITS: tl.constexpr,
):  # fmt: skip
    row = block_of_rows(BLOCK_ROWS)
    unit, k = tl.arange(0, BLOCK_UNITS)[None, :], tl.arange(0, BLOCK_UNITS)[:, None]
    mask = (row < rows) & (unit < H)
    w0, w1, w2, w3 = get_weights(w_hh + unit * WIDTH + k, H, WIDTH, GATES)
    zeros = tl.zeros((BLOCK_ROWS, BLOCK_UNITS), tl.float32)
    b0, b1, b2, b3 = get_biases(b_hh, has_bias, unit, zeros, H, GATES)

    step = steps * 0
    at = row * row_stride
    keep = mask & is_open(closed, step, row, rows)
    h, carry = get(h_0 + row * H + unit, keep), get(carry_0 + row * H + unit, keep)
    x0, x1, x2, x3 = get_gates(slots + at * (SLOTS * H) + unit, mask, H, GATES)
    while step < steps:
        # Load the next step's input and mask now, so that they arrive while this step computes.
        step += 1
        ahead = slots + (at + step_stride) * (SLOTS * H) + unit
        next0, next1, next2, next3 = get_gates(ahead, mask & (step < steps), H, GATES)
        keep = mask & is_open(closed, step, row, rows)

        entering = rounded(narrow(h, out), TF32)
        h0, h1, h2, h3 = add_products(entering, w0, w1, w2, w3, b0, b1, b2, b3, GATES, TF32)
        h, carry = step_forward(
            x0, x1, x2, x3, h0, h1, h2, h3, h, carry, slots, saved_h, saved_c, out, save,
            at, unit, mask, CELL, SLOTS, STATES, H,
        )  # fmt: skip
        h, carry = tl.where(keep, h, 0.0), tl.where(keep, carry, 0.0)
        x0, x1, x2, x3 = next0, next1, next2, next3
        at += step_stride
    put_state(h_n, c_n, h, carry, row * H + unit, mask, STATES)


@triton.jit(do_not_specialize=[*RUN_TIME, *HAS_GRADS])
def resident_backward(
    slots,  # [T * B, SLOTS * H] float32
    saved_carry,  # [T * B, H]
    grad_out,  # [T * B, H]
    grad_h_n,  # [B, H]
    grad_c_n,  # [B, H]
    has_grad_out, has_grad_h, has_grad_c,  # if not, the gradient is zero and is never read
    grad_from_x,  # [T * B, G * H]: of the input's products
    grad_from_h,  # [T * B, G * H]: of the hidden state's
    grad_h_0,  # [B, H]
    grad_c_0,  # [B, H]
    w_hh,  # [G * H, WIDTH], packed
    closed,  # [T + 1, B]
    steps, rows, step_stride, row_stride,
    CELL: tl.constexpr, GATES: tl.constexpr, SLOTS: tl.constexpr, STATES: tl.constexpr,
    CARRIES: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr, TF32: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_UNITS: tl.constexpr,
):  # fmt: skip
    row = block_of_rows(BLOCK_ROWS)
    unit, k = tl.arange(0, BLOCK_UNITS)[None, :], tl.arange(0, BLOCK_UNITS)[:, None]
    mask = (row < rows) & (unit < H)
    # The weights' lines past H are harmless, since they multiply gradients of zero.
    w0, w1, w2, w3 = get_weights(w_hh + k * WIDTH + unit, H, WIDTH, GATES)

    step = steps
    keep = mask & is_open(closed, step, row, rows)
    grad_h = get(grad_h_n + row * H + unit, keep & (has_grad_h != 0))
    grad_carry = get(grad_c_n + row * H + unit, keep & (has_grad_c != 0))
    while step > 0:
        step -= 1
        keep = mask & is_open(closed, step, row, rows)
        at = row * row_stride + step.to(tl.int64) * step_stride
        grad_carry, d0, d1, d2, d3 = step_backward(
            grad_h, grad_carry, slots, saved_carry, grad_out, has_grad_out, grad_from_x,
            grad_from_h, at, unit, mask, CELL, GATES, SLOTS, H, TF32,
        )  # fmt: skip
        grad_h = tl.zeros((BLOCK_ROWS, BLOCK_UNITS), tl.float32)
        grad_h = dot(narrow(d0, w_hh), w0, grad_h, TF32)
        if GATES > 1:
            grad_h = dot(narrow(d1, w_hh), w1, grad_h, TF32)
        if (_SPILLS_WEIGHTS or H % 8 != 0) and GATES * BLOCK_UNITS == 512:
            tl.debug_barrier()
        if GATES > 2:
            grad_h = dot(narrow(d2, w_hh), w2, grad_h, TF32)
        if GATES > 3:
            grad_h = dot(narrow(d3, w_hh), w3, grad_h, TF32)
        grad_h, grad_carry = tl.where(keep, grad_h, 0.0), tl.where(keep, grad_carry, 0.0)
    put_initial_grads(grad_h_0, grad_c_0, grad_h, grad_carry, row * H + unit, mask, STATES)
