"""Launches the kernel that packs the operands and merges the masks."""

import math

import torch
from torch import Tensor

from fastrnn._kernels.contract import Call, Job, Layout
from fastrnn._kernels.gpu import ceil_div
from fastrnn._kernels.triton import plan
from fastrnn._kernels.triton.kernels.pack import pack

_BLOCK, _WARPS = 4096, 16  # 8 elements for each thread, which in 16 bits are one load


def layout(job: Job) -> Layout:
    """Lays out the packed weight_ih and weight_hh. A tile may begin at any line of them."""
    _, _, inputs, hidden, gates = job.sizes
    lines = gates * hidden + plan.PADDING
    return [((lines, plan.padded(columns)), job.dtype) for columns in (inputs, hidden)]


def is_saved(job: Job) -> bool:
    """Tells whether the packed weights are small enough to keep, which spares backward a launch."""
    return sum(job.sizes.weights) <= 1 << 18


class Packer:
    def __init__(self, job: Job) -> None:
        steps, rows, inputs, hidden, gates = job.sizes
        self._shapes = ih, hh = [shape for shape, _ in layout(job)]
        blocks = [ceil_div(math.prod(shape), _BLOCK) for shape in self._shapes]
        self._weight_blocks = sum(blocks)
        self._h_blocks = ceil_div(rows * hh[1], _BLOCK)
        self._mask_blocks = ceil_div((steps + 1) * rows, _BLOCK)
        self._sizes = (
            *plan.run_time_sizes(job), gates * hidden, inputs, hidden, *ih, hh[1], *blocks,
            job.precision == "tf32", _BLOCK,
        )  # fmt: skip

    def new_weights(self, call: Call) -> list[Tensor]:
        return [call.x.new_empty(shape) for shape in self._shapes]

    def forward(self, call: Call, weights: list[Tensor], h: Tensor | None, closed: Tensor) -> None:
        """Packs the weights into `weights` and the first state into `h`, and fills `closed`."""
        h_blocks = 0 if h is None else self._h_blocks
        blocks = self._weight_blocks + h_blocks + self._mask_blocks
        self._launch(blocks, call, weights, weights[1] if h is None else h, h_blocks, closed)

    def backward(self, call: Call, closed: Tensor) -> list[Tensor]:
        """Packs the weights alone."""
        weights = self.new_weights(call)
        self._launch(self._weight_blocks, call, weights, weights[1], 0, closed)
        return weights

    def _launch(
        self,
        blocks: int,
        call: Call,
        weights: list[Tensor],
        h: Tensor,
        h_blocks: int,
        closed: Tensor,
    ) -> None:
        done, reset = call.done, call.reset
        pack[(blocks,)](
            call.weight_ih, call.weight_hh, *weights, call.h, h, h_blocks,
            *(closed if mask is None else mask.view(torch.uint8) for mask in (done, reset)),
            int(done is not None), int(reset is not None), closed, *self._sizes, num_warps=_WARPS,
        )  # fmt: skip
