"""The scans, forward and backward. `csrc/scans.h` has the same arithmetic.

A program takes BLOCK units of the flattened state through all steps. It loads a tile of STEPS steps
at once, so that their loads overlap, and then runs the recurrence down the tile. A complex value is
a pair of tiles. The imaginary tile of a real scan is zeros, which the compiler removes.
"""

import triton
import triton.language as tl

from fastrnn._kernels.triton.kernels.numerics import get, put, sigmoid

_SHARED = ["a", "b", "h_0", "states", "closed", "steps", "rows", "width"]
_SHARED += ["step_stride", "row_stride"]


@triton.jit
def get_pair(pointer, mask, COMPLEX: tl.constexpr):
    real = get(pointer, mask)
    return real, get(pointer + 1, mask) if COMPLEX else tl.zeros_like(real)


@triton.jit
def put_pair(pointer, real, imag, mask, COMPLEX: tl.constexpr):
    put(pointer, real, mask)
    if COMPLEX:
        put(pointer + 1, imag, mask)


@triton.jit
def product(a_real, a_imag, b_real, b_imag, COMPLEX: tl.constexpr):
    real, imag = a_real * b_real, tl.zeros_like(a_real * b_real)
    if COMPLEX:
        real, imag = real - a_imag * b_imag, a_real * b_imag + a_imag * b_real
    return real, imag


@triton.jit
def line(tile, here):
    """Returns the one line of a tile where `here` is true, as `[1, BLOCK]`."""
    return tl.sum(tl.where(here, tile, 0.0), 0)[None, :]


@triton.jit
def own_units(rows, width, COMPLEX: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the units' offsets in a state, their rows and columns, and whether they exist."""
    unit = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    number = unit * 2 if COMPLEX else unit
    return number, number // width, number % width, number // width < rows


@triton.jit
def gates(sums, width, mask):
    """Returns a MinGRU's z, p and candidate, and the candidate's slope."""
    u, z, p = get(sums, mask), get(sums + width, mask), get(sums + width + width, mask)
    curve = sigmoid(u)
    slope = tl.where(u >= 0, 1.0, curve * (1.0 - curve))
    return sigmoid(z), sigmoid(p), tl.where(u >= 0, u + 0.5, curve), slope


@triton.jit(
    do_not_specialize=[*_SHARED, "done", "reset", "out", "h_n", "has_done", "has_reset", "save"]
)
def scan_forward(
    a, b, h_0, states, closed, done, reset, out, h_n,
    has_done, has_reset, save,  # if not, those arrays are never touched
    steps, rows, width, step_stride, row_stride,
    COMPLEX: tl.constexpr, FIXED: tl.constexpr, GATED: tl.constexpr,
    STEPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    number, row, column, inside = own_units(rows, width, COMPLEX, BLOCK)
    saves_closed = inside & (column == 0) & (save != 0)
    nth = tl.arange(0, STEPS)[:, None]
    h_real, h_imag = get_pair(h_0 + number, inside, COMPLEX)
    if FIXED:
        a_real, a_imag = get_pair(a + column, inside, COMPLEX)

    first = 0
    while first < steps:
        step = first + nth.to(tl.int64)
        position, exists = step * step_stride + row * row_stride, inside & (step < steps)
        at = position * width + column
        ended = tl.load(done + (position - step_stride), exists & (step > 0) & (has_done != 0), 0)
        is_closed = (ended | tl.load(reset + position, exists & (has_reset != 0), 0)) != 0
        b_real, b_imag = get_pair(b + at, exists, COMPLEX)
        if GATED:
            x = b_real
            z, p, candidate, _ = gates(a + position * width * 3 + column, width, exists)
            a_real, a_imag, b_real = 1.0 - z, b_imag, z * candidate
        elif not FIXED:
            a_real, a_imag = get_pair(a + at, exists, COMPLEX)

        all_real, all_imag = b_real, b_imag
        for i in tl.static_range(STEPS):
            before_real = tl.where(is_closed, 0.0, h_real)
            before_imag = tl.where(is_closed, 0.0, h_imag)
            real, imag = product(a_real, a_imag, before_real, before_imag, COMPLEX)
            all_real = tl.where(nth == i, real + b_real, all_real)
            all_imag = tl.where(nth == i, imag + b_imag, all_imag)
            h_real = tl.where(first + i < steps, line(all_real, nth == i), h_real)
            h_imag = tl.where(first + i < steps, line(all_imag, nth == i), h_imag)

        if GATED:
            put(states + at, all_real, exists & (save != 0))
            all_real = p * all_real + (1.0 - p) * x
        put_pair(out + at, all_real, all_imag, exists, COMPLEX)
        tl.store(closed + step * rows + row, is_closed.to(tl.uint8), exists & saves_closed)
        first += STEPS

    last = (steps - 1).to(tl.int64)
    ends = tl.load(done + last * step_stride + row * row_stride, inside & (has_done != 0), 0) != 0
    put_pair(
        h_n + number, tl.where(ends, 0.0, h_real), tl.where(ends, 0.0, h_imag), inside, COMPLEX
    )
    tl.store(closed + (last + 1) * rows + row, ends.to(tl.uint8), saves_closed)


@triton.jit(
    do_not_specialize=[
        *_SHARED,
        "grad_out",
        "grad_h_n",
        "grad_a",
        "grad_b",
        "grad_h_0",
        "has_grad_h_n",
    ]
)
def scan_backward(
    a, b, h_0, states, closed, grad_out, grad_h_n, grad_a, grad_b, grad_h_0,
    has_grad_h_n,
    steps, rows, width, step_stride, row_stride,
    COMPLEX: tl.constexpr, FIXED: tl.constexpr, GATED: tl.constexpr,
    STEPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    number, row, column, inside = own_units(rows, width, COMPLEX, BLOCK)
    nth = tl.arange(0, STEPS)[:, None]
    goes_on = tl.load(closed + steps.to(tl.int64) * rows + row, inside, 1) == 0
    later_real, later_imag = get_pair(grad_h_n + number, goes_on & (has_grad_h_n != 0), COMPLEX)
    h_real, h_imag = get_pair(h_0 + number, inside, COMPLEX)
    sum_real, sum_imag = tl.zeros_like(h_real), tl.zeros_like(h_real)
    if FIXED:
        a_real, a_imag = get_pair(a + column, inside, COMPLEX)

    last = steps - 1
    while last >= 0:
        step = last - nth.to(tl.int64)
        position, exists = step * step_stride + row * row_stride, inside & (step >= 0)
        at = position * width + column
        is_open = tl.load(closed + step * rows + row, exists, 1) == 0
        earlier = states + (position - step_stride) * width + column
        before_real, before_imag = get_pair(earlier, exists & (step > 0), COMPLEX)
        before_real = tl.where(is_open, tl.where(step > 0, before_real, h_real), 0.0)
        before_imag = tl.where(is_open, tl.where(step > 0, before_imag, h_imag), 0.0)
        grad_real, grad_imag = get_pair(grad_out + at, exists, COMPLEX)
        if GATED:
            in_a, x = position * width * 3 + column, get(b + at, exists)
            z, p, candidate, slope = gates(a + in_a, width, exists)
            a_real, a_imag, grad_x, grad_real = (
                1.0 - z,
                grad_imag,
                grad_real * (1.0 - p),
                grad_real * p,
            )
        elif not FIXED:
            a_real, a_imag = get_pair(a + at, exists, COMPLEX)

        for i in tl.static_range(STEPS):
            grad_real = tl.where(nth == i, grad_real + later_real, grad_real)
            grad_imag = tl.where(nth == i, grad_imag + later_imag, grad_imag)
            real, imag = product(a_real, -a_imag, grad_real, grad_imag, COMPLEX)
            passes = (nth == i) & is_open
            later_real = tl.where(last >= i, line(real, passes), later_real)
            later_imag = tl.where(last >= i, line(imag, passes), later_imag)

        if GATED:
            h = a_real * before_real + z * candidate
            put(grad_a + in_a, grad_real * z * slope, exists)
            put(grad_a + in_a + width, grad_real * (candidate - before_real) * z * a_real, exists)
            put(grad_a + in_a + width + width, grad_x * (h - x) * p, exists)
            put(grad_b + at, grad_x, exists)
        else:
            put_pair(grad_b + at, grad_real, grad_imag, exists, COMPLEX)
            real, imag = product(before_real, -before_imag, grad_real, grad_imag, COMPLEX)
            if FIXED:
                sum_real += tl.sum(tl.where(exists, real, 0.0), 0)[None, :]
                sum_imag += tl.sum(tl.where(exists, imag, 0.0), 0)[None, :]
            else:
                put_pair(grad_a + at, real, imag, exists, COMPLEX)
        last -= STEPS

    put_pair(grad_h_0 + number, later_real, later_imag, inside, COMPLEX)
    if FIXED:
        put_pair(grad_a + number, sum_real, sum_imag, inside, COMPLEX)
