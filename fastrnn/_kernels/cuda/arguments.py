"""A job as the kernels see it: `csrc/cuda/kernels/problem.h`, which describes each field."""

import functools
from typing import cast

from fastrnn._cells import CELLS
from fastrnn._kernels.contract import Job
from fastrnn._kernels.cuda import card
from fastrnn._kernels.cuda.card import Card
from fastrnn._kernels.cuda.programs import Program
from fastrnn._kernels.gpu import ceil_div

SIZES = (
    *("steps", "rows", "inputs", "hidden", "step_stride", "row_stride"),
    *("padded_inputs", "padded_hidden", "packed_inputs", "saved_inputs", "saved_width"),
    *("partial_count", "teams", "team_size", "team_rows"),
)
_LAYER = ("x", "w_ih", "w_hh", "saved_h", "saved_c", "slots", "transposed", "closed")
FORWARD = (
    *_LAYER,
    *("done", "reset", "b_ih", "b_hh", "h0", "c0", "out", "h_n", "c_n"),
    *("weights", "operands", "carries", "products", "counters"),
)
BACKWARD = (
    *_LAYER,
    *("grad_out", "grad_h_n", "grad_c_n", "grad_x", "grad_h0", "grad_c0", "grad_weights"),
    *("grad_from_x", "grad_from_h", "bias_partials", "carries", "products", "partials"),
    *("counters", "weight_sums"),
)

PIECE_BYTES, SLAB_BYTES, FLOAT_BYTES = 16, 64, 4
# Up to here a block can keep the recurrent weights to itself.
_ON_CHIP_UP_TO = 128


def padded(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


class Geometry:
    def __init__(self, job: Job) -> None:
        self.job, self.element_bytes = job, job.dtype.itemsize
        self.cell = CELLS[job.cell]
        self.slots_bytes = self.cell.slots * FLOAT_BYTES
        self.steps, self.rows, self.inputs, self.hidden, self.gates = job.sizes
        self.positions = self.steps * self.rows
        self.step_stride, self.row_stride = (1, self.steps) if job.batch_first else (self.rows, 1)
        self.padded_inputs = padded(self.inputs, SLAB_BYTES // self.element_bytes)
        self.padded_hidden = padded(self.hidden, 32)
        self.depth = self.padded_inputs + self.padded_hidden  # of the packed weights
        self.gate_lines = self.gates * self.padded_hidden  # likewise
        # x is saved beside h, so that one product can give both weights' gradients. That saves
        # nothing in a narrow layer, whose gates' gradients stay in L2, nor with a deep input.
        saves_x = self.hidden > _ON_CHIP_UP_TO and self.inputs <= self.hidden
        self.saved_inputs = self.padded_inputs if saves_x and not self.cell.splits_products else 0
        self.saved_width = self.depth if self.saved_inputs else self.hidden

    @functools.cached_property
    def card(self) -> Card:
        return cast(Card, card.find(self.job.device))

    @property
    def precision(self) -> str:
        """The job's precision, but true float32 on a card without tf32, as in cuDNN."""
        lacks_it = self.job.precision == "tf32" and not self.card.has_tf32_and_bfloat16
        return "float32" if lacks_it else self.job.precision

    def program(self, file: str, **constants: int) -> Program:
        values = tuple((name, int(value)) for name, value in constants.items())
        return Program(file, self.job.cell, self.precision, values)

    @property
    def fits_on_chip(self) -> bool:
        """Whether a block can keep the recurrent weights, which a single step gains nothing from.

        If so, forward saves the transposed weights for backward.
        """
        return self.steps > 1 and self.hidden <= _ON_CHIP_UP_TO
