"""Launches the products outside the time loop."""

import torch
from torch import Tensor

from fastrnn._cells import CELLS
from fastrnn._kernels.contract import Job
from fastrnn._kernels.gpu import ceil_div
from fastrnn._kernels.triton import plan
from fastrnn._kernels.triton.kernels import gemm

_ENOUGH_PROGRAMS = 256  # to keep every multiprocessor of a large card busy


def settings(job: Job) -> dict[str, int]:
    tensor_cores = plan.uses_tensor_cores(job)
    large = tensor_cores and min(job.sizes.inputs, job.sizes.hidden) > 128
    tile = 128 if large else 64
    blocks = {"BLOCK_M": tile, "BLOCK_N": tile, "BLOCK_K": 32 if tensor_cores else 16}
    # A stated limit stops ptxas from spilling. 168 fits three small blocks on a multiprocessor, but
    # is too few for true float32.
    registers = 168 if tensor_cores and not large else 255
    return blocks | {"num_warps": 8 if large else 4, "num_stages": 3, "maxnreg": registers}


class Products:
    """Launches one job's products, on a packed `w_ih` and rounded gradients of the gates."""

    def __init__(self, job: Job) -> None:
        steps, rows, inputs, hidden, gates = self._sizes = job.sizes
        positions, gate_rows, width = steps * rows, gates * hidden, plan.padded(inputs)
        self._positions, self._gate_rows = positions, gate_rows
        self._tf32, self._settings = job.precision == "tf32", settings(job)
        slots = CELLS[job.cell].slots * hidden
        # Each is a grid, and the sizes that `gemm.project` takes.
        self._forward = (
            (self._tiles(positions, gate_rows),),
            (positions, inputs, gate_rows, inputs, 1, width, plan.padded(gate_rows), slots),
        )
        self._backward = (
            (self._tiles(positions, inputs),),
            (positions, gate_rows, inputs, gate_rows, width, 1, width, inputs),
        )
        # The weights' gradient has few tiles and a long sum, so the sum is split to fill the card.
        # A least span limits the partial sums' memory, and a largest span their rounding error.
        tiles = self._tiles(gate_rows, inputs), self._tiles(gate_rows, hidden)
        span = ceil_div(positions * tiles[1], _ENOUGH_PROGRAMS)
        self._span = ceil_div(min(max(span, 128), 1 << 16), 32) * 32
        self._splits = ceil_div(positions, self._span)
        self._sum_grids = [(each, self._splits) for each in tiles]

    def of_input(self, x: Tensor, w_ih: Tensor, bias: Tensor | None, slots: Tensor) -> None:
        (grid, sizes), tf32 = self._forward, self._tf32
        gemm.project[grid](x, w_ih, bias, slots, *sizes, tf32, tf32, **self._settings)

    def input_gradient(self, from_x: Tensor, w_ih: Tensor, grad_x: Tensor) -> None:
        grid, sizes = self._backward
        gemm.project[grid](from_x, w_ih, None, grad_x, *sizes, False, self._tf32, **self._settings)

    def weight_gradients(
        self, x: Tensor, saved_h: Tensor, from_x: Tensor, from_h: Tensor, grad_weights: Tensor
    ) -> None:
        """Sums over positions in a fixed order, without atomics, so that results repeat."""
        direct = self._splits == 1 and grad_weights.dtype == torch.float32
        shape = self._splits, grad_weights.numel()
        partial = grad_weights.view(shape) if direct else x.new_empty(shape, dtype=torch.float32)
        w_ih, w_hh, b_ih, b_hh = partial.split_with_sizes(self._sizes.weights, dim=1)
        operands = (from_x, x, w_ih, b_ih), (from_h, saved_h, w_hh, b_hh)
        for grid, (grad, source, weight, bias) in zip(self._sum_grids, operands, strict=True):
            gemm.reduce_positions[grid](
                grad, source, weight, bias, self._positions, self._span,
                self._gate_rows, source.shape[-1], shape[1], self._tf32, **self._settings,
            )  # fmt: skip
        if grad_weights.dtype != torch.float32:
            grad_weights.copy_(partial[0] if self._splits == 1 else partial.sum(dim=0))
        elif not direct:
            torch.sum(partial, dim=0, out=grad_weights)

    def _tiles(self, rows: int, columns: int) -> int:
        down = ceil_div(rows, self._settings["BLOCK_M"])
        return down * ceil_div(columns, self._settings["BLOCK_N"])
