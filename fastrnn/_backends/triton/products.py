"""Launches the products outside the time loop."""

import torch
from torch import Tensor

from fastrnn._backends.contract import Call, Sizes
from fastrnn._backends.triton import plan
from fastrnn._backends.triton.kernels import gemm


def project(sizes: Sizes, a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor, tf32: bool) -> None:
    """Writes `a @ b + bias` into the first columns of `c`."""
    positions, (depth, columns) = sizes.steps * sizes.rows, b.shape
    settings = plan.gemm(sizes, a, tf32)
    gemm.project[(_tiles(positions, columns, settings),)](
        a, b, bias, c, positions, columns, depth, *b.stride(), c.shape[-1], tf32, **settings
    )


def weight_gradients(
    call: Call,
    sizes: Sizes,
    saved_h: Tensor,
    grad_from_x: Tensor,
    grad_from_h: Tensor,
    grad_weights: Tensor,
    tf32: bool,
) -> None:
    """Sums over positions in a fixed order, without atomics, so that results repeat."""
    positions, gate_rows = sizes.steps * sizes.rows, sizes.gates * sizes.hidden
    settings = plan.gemm(sizes, call.x, tf32)
    span = plan.split_span(positions, _tiles(gate_rows, sizes.hidden, settings))
    splits = -(-positions // span)
    direct = splits == 1 and grad_weights.dtype == torch.float32
    shape = splits, grad_weights.numel()
    partial = grad_weights.view(shape) if direct else call.x.new_empty(shape, dtype=torch.float32)
    w_ih, w_hh, b_ih, b_hh = partial.split_with_sizes(sizes.weights, dim=1)
    for grad, source, weight, bias in (
        (grad_from_x, call.x, w_ih, b_ih),
        (grad_from_h, saved_h, w_hh, b_hh),
    ):
        columns = source.shape[-1]
        gemm.reduce_positions[(_tiles(gate_rows, columns, settings), splits)](
            grad, source, weight, bias, positions, span, gate_rows, columns, shape[1],
            tf32, **settings,
        )  # fmt: skip
    if grad_weights.dtype != torch.float32:
        grad_weights.copy_(partial[0] if splits == 1 else partial.sum(dim=0))
    elif not direct:
        torch.sum(partial, dim=0, out=grad_weights)


def _tiles(rows: int, columns: int, settings: dict[str, int]) -> int:
    return -(-rows // settings["BLOCK_M"]) * -(-columns // settings["BLOCK_N"])
