"""One step's loads and stores, which the resident and the streamed time loops share.

`at` is a column of positions and `unit` a row of hidden units, so together they span a tile.
Triton 3.1 has no tuples, so gates go in fours. Those past a cell's last are never used.
"""

import triton
import triton.language as tl

from fastrnn._kernels.triton.kernels.cells import cell_backward, cell_forward
from fastrnn._kernels.triton.kernels.numerics import dot, get, put, rounded

# Arguments that change from call to call.
RUN_TIME = ["steps", "rows", "step_stride", "row_stride"]
HAS_GRADS = ["has_grad_out", "has_grad_h", "has_grad_c"]


@triton.jit
def block_of_rows(BLOCK_ROWS: tl.constexpr):
    """Returns this program's rows as a column. It is int64, since arrays can pass 2^31 elements."""
    return (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]


@triton.jit
def is_open(closed, boundary, row, rows):
    """Tells whether state may cross `boundary`. It is False for rows past the last."""
    return tl.load(closed + boundary.to(tl.int64) * rows + row, row < rows, other=1) == 0


@triton.jit
def get_gates(pointer, mask, H: tl.constexpr, GATES: tl.constexpr):
    g0 = get(pointer, mask)
    g1 = get(pointer + H, mask) if GATES > 1 else g0
    g2 = get(pointer + 2 * H, mask) if GATES > 2 else g1
    g3 = get(pointer + 3 * H, mask) if GATES > 3 else g2
    return g0, g1, g2, g3


@triton.jit
def put_gates(pointer, g0, g1, g2, g3, mask, H: tl.constexpr, GATES: tl.constexpr):
    put(pointer, g0, mask)
    if GATES > 1:
        put(pointer + H, g1, mask)
    if GATES > 2:
        put(pointer + 2 * H, g2, mask)
    if GATES > 3:
        put(pointer + 3 * H, g3, mask)


@triton.jit
def get_weights(pointer, H: tl.constexpr, WIDTH: tl.constexpr, GATES: tl.constexpr):
    """Loads the same tile of each gate's recurrent weights. Lines past H are the next gate's."""
    gate = tl.full((), H, tl.int64) * WIDTH
    w0 = tl.load(pointer)
    w1 = tl.load(pointer + gate) if GATES > 1 else w0
    w2 = tl.load(pointer + 2 * gate) if GATES > 2 else w1
    w3 = tl.load(pointer + 3 * gate) if GATES > 3 else w2
    return w0, w1, w2, w3


@triton.jit
def add_products(h, w0, w1, w2, w3, h0, h1, h2, h3, GATES: tl.constexpr, TF32: tl.constexpr):
    h0 = dot(h, w0, h0, TF32)
    if GATES > 1:
        h1 = dot(h, w1, h1, TF32)
    if GATES > 2:
        h2 = dot(h, w2, h2, TF32)
    if GATES > 3:
        h3 = dot(h, w3, h3, TF32)
    return h0, h1, h2, h3


@triton.jit
def get_biases(b_hh, has_bias, unit, zeros, H: tl.constexpr, GATES: tl.constexpr):
    """Loads the recurrent biases, from which each gate's product with the hidden state starts."""
    b0, b1, b2, b3 = get_gates(b_hh + unit, (unit < H) & (has_bias != 0), H, GATES)
    return zeros + b0, zeros + b1, zeros + b2, zeros + b3


@triton.jit
def step_forward(
    x0, x1, x2, x3, h0, h1, h2, h3, h, carry, slots, saved_h, saved_c, out, save, at, unit, mask,
    CELL: tl.constexpr, SLOTS: tl.constexpr, STATES: tl.constexpr, H: tl.constexpr,
):  # fmt: skip
    """Runs the cell and stores its results. The slots replace the input's products."""
    h_next, carry_next, s0, s1, s2, s3 = cell_forward(x0, x1, x2, x3, h0, h1, h2, h3, carry, CELL)
    # What is stored from here on overwrites what other warps may still be loading.
    tl.debug_barrier()
    put(out + at * H + unit, h_next, mask)
    if save != 0:
        put_gates(slots + at * (SLOTS * H) + unit, s0, s1, s2, s3, mask, H, SLOTS)
        put(saved_h + at * H + unit, h, mask)
        if STATES == 2:
            put(saved_c + at * H + unit, carry, mask)
    return h_next, carry_next


@triton.jit
def put_state(h_n, c_n, h, carry, state, mask, STATES: tl.constexpr):
    put(h_n + state, h, mask)
    if STATES == 2:
        put(c_n + state, carry, mask)


@triton.jit
def step_backward(
    grad_h, grad_carry, slots, saved_carry, grad_out, has_grad_out, grad_from_x, grad_from_h,
    at, unit, mask, CELL: tl.constexpr, GATES: tl.constexpr, SLOTS: tl.constexpr, H: tl.constexpr,
    TF32: tl.constexpr,
):  # fmt: skip
    """Goes back through the cell. Returns the gradients of the carry and of `h0..h3`."""
    grad_h += get(grad_out + at * H + unit, mask & (has_grad_out != 0))
    s0, s1, s2, s3 = get_gates(slots + at * (SLOTS * H) + unit, mask, H, SLOTS)
    carry = get(saved_carry + at * H + unit, mask)
    grad_carry, d0, d1, d2, d3, d2_hidden = cell_backward(
        s0, s1, s2, s3, carry, grad_h, grad_carry, CELL
    )
    d0, d1, d2 = rounded(d0, TF32), rounded(d1, TF32), rounded(d2, TF32)
    d3, d2_hidden = rounded(d3, TF32), rounded(d2_hidden, TF32)
    gates = at * (GATES * H) + unit
    put_gates(grad_from_x + gates, d0, d1, d2, d3, mask, H, GATES)
    if SLOTS > GATES:  # otherwise the two are one array
        put_gates(grad_from_h + gates, d0, d1, d2_hidden, d3, mask, H, GATES)
    return grad_carry, d0, d1, d2_hidden, d3


@triton.jit
def put_initial_grads(grad_h0, grad_c0, grad_h, grad_carry, state, mask, STATES: tl.constexpr):
    if STATES == 1:  # the carry is h, or its gradient has stayed zero
        grad_h += grad_carry
    put_state(grad_h0, grad_c0, grad_h, grad_carry, state, mask, STATES)
