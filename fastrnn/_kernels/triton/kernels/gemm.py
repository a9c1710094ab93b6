"""The matrix products outside the time loop.

torch's products cannot be used, because they follow another precision flag than `nn.LSTM` does.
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


@triton.jit
def tile_indices(N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Returns this program's tile of the result. Tiles use the grid's first axis, the longest."""
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    m = (tl.program_id(0) // across).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = (tl.program_id(0) % across).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    return m, n


@triton.jit(do_not_specialize=["positions", "depth"])
def project(
    a,  # [positions, K]
    b,  # [K, PADDED_N]: packed weights, with the strides below
    bias,  # [N], or None
    c,  # [positions, N] = a b + bias, with rows C_STRIDE apart
    positions,
    depth,  # K again
    N: tl.constexpr, K: tl.constexpr,
    K_STRIDE: tl.constexpr, N_STRIDE: tl.constexpr, PADDED_N: tl.constexpr, C_STRIDE: tl.constexpr,
    ROUND_A: tl.constexpr,
    TF32: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    m, n = tile_indices(N, BLOCK_M, BLOCK_N)
    m, n = m[:, None], n[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    offsets = tl.arange(0, BLOCK_K)[:, None].to(tl.int64) * K_STRIDE + n * N_STRIDE
    for first in run_time_range(0, depth, BLOCK_K):
        left = get_columns(a + m * K, m < positions, first + tl.arange(0, BLOCK_K), K, BLOCK_K)
        right = tl.load(b + offsets, n < PADDED_N, other=0.0)
        total = dot(rounded(left, ROUND_A), right, total, TF32)
        b += BLOCK_K * K_STRIDE
    if bias is not None:
        total += get(bias + n, n < N)
    put(c + m * C_STRIDE + n, total, (m < positions) & (n < N))


@triton.jit(do_not_specialize=["positions", "span"])
def reduce_positions(
    a,  # [positions, M], rounded
    b,  # [positions, N]
    products,  # [splits][M, N] float32 = aᵀ b over each split's positions
    sums,  # [splits][M] float32 = a summed over the same
    positions,
    span,  # positions to a split; the grid's second axis counts the splits
    M: tl.constexpr, N: tl.constexpr, SPLIT_STRIDE: tl.constexpr,
    TF32: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    m, n = tile_indices(N, BLOCK_M, BLOCK_N)
    split = tl.program_id(1).to(tl.int64)
    begin = split * span
    count = tl.minimum(positions - begin, span).to(tl.int32)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    summed = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for first in run_time_range(0, count, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        inside = (m[:, None] < M) & (k[None, :] < count)
        left = tl.load(a + (begin + k[None, :]) * M + m[:, None], inside, other=0.0)
        inside = (k[:, None] < count) & (n[None, :] < N)
        right = tl.load(b + (begin + k[:, None]) * N + n[None, :], inside, other=0.0)
        total = dot(left, rounded(right, TF32), total, TF32)
        summed += left.to(tl.float32)
    inside = (m[:, None] < M) & (n[None, :] < N)
    tl.store(products + split * SPLIT_STRIDE + m[:, None] * N + n[None, :], total, inside)
    tl.store(sums + split * SPLIT_STRIDE + m, tl.sum(summed, 1), (m < M) & (tl.min(n, 0) == 0))
