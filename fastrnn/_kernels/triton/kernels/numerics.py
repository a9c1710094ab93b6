"""Rounding, products and activations."""

import os

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on"))


def _interpreted_range(start, stop, step):
    """Replaces `range`: Triton 3.6's interpreter fails on run-time bounds under NumPy 2.4."""
    return range(start, stop.handle.data.item(), step)


run_time_range = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def round_mantissa(x, BITS: tl.constexpr):
    """Rounds a float32 to nearest, keeping `BITS` bits of mantissa. Inf and NaN are kept."""
    signed_power = (x.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
    nudged = (x + signed_power * (0.5 / (1 << BITS))).to(tl.int32, bitcast=True)
    return (nudged & -(1 << (23 - BITS))).to(tl.float32, bitcast=True)


@triton.jit
def narrow(x, like):
    """Converts a float32 to the dtype that the pointer `like` points to."""
    if INTERPRETED and like.dtype.element_ty == tl.bfloat16:
        x = round_mantissa(x, 7)  # the interpreter would truncate
    return x.to(like.dtype.element_ty)


@triton.jit
def put(pointer, x, mask):
    tl.store(pointer, narrow(x, pointer), mask)


@triton.jit
def get(pointer, mask):
    """Loads values as float32, with 0 wherever the mask is false."""
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit
def rounded(x, TF32: tl.constexpr):
    if TF32:
        x = round_mantissa(x, 10)  # tensor cores would truncate, which biases every product
    return x


@triton.jit
def get_columns(pointer, mask, k, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """Loads the columns `k` of rows of length K. Only a ragged K has its bound checked."""
    if K % BLOCK_K != 0:
        mask = mask & (k[None, :] < K)
    return tl.load(pointer + k[None, :], mask, other=0.0)


@triton.jit
def dot(a, b, total, TF32: tl.constexpr):
    """Returns `total + a @ b`, for operands that are already rounded."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)  # it multiplies bfloat16's bits as integers
    if TF32:
        total = tl.dot(a, b, total, input_precision="tf32")
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def sigmoid(x):
    e = tl.exp(-tl.abs(x))
    return tl.where(x < 0, e, 1.0) / (1.0 + e)


@triton.jit
def tanh(x):
    e = tl.exp(-2.0 * tl.abs(x))
    far = tl.where(x < 0, e - 1.0, 1.0 - e) / (1.0 + e)
    # Near 0 that difference cancels. Below 1/4, Taylor's series to x^7 is within 4e-7.
    small = tl.abs(x) < 0.25
    x = tl.where(small, x, 0.0)
    x2 = x * x
    near = x + x * x2 * (-1 / 3 + x2 * (2 / 15 - x2 * (17 / 315)))
    return tl.where(small, near, far)
