"""Schedules the launches around a route's time loop, from `csrc/cuda/kernels/common.cu`."""

import abc
import functools
from typing import cast

import torch

from fastrnn._kernels.contract import MANY_ROWS, Job
from fastrnn._kernels.cuda import card
from fastrnn._kernels.cuda.arguments import FLOAT_BYTES, PIECE_BYTES, Geometry
from fastrnn._kernels.cuda.passes import CudaLauncher
from fastrnn._kernels.cuda.programs import Kernel, Program
from fastrnn._kernels.cuda.schedule import Gemm, Launch, Matrix, Needs, Schedule
from fastrnn._kernels.gpu import ceil_div

_THREADS, _STATE_ROWS, _BIAS_UNITS = 256, 4, 8  # as in common.cu
TILE_THREADS, TILE_UNITS, TILE_ROWS = 128, 32, 64  # as in tile.cuh


class Route(abc.ABC):
    """The base of a CUDA route, whose `<name>.cu` has `<name>_forward` and `<name>_backward`."""

    name: str
    check_rows = MANY_ROWS
    projects = False  # the input's products are made beforehand, for all steps at once

    def serves(self, p: Geometry) -> bool:
        return True

    def is_preferred(self, p: Geometry, its_card: card.Card) -> bool:
        """Tells whether this route should be faster than those after it."""
        return True

    @abc.abstractmethod
    def forward_loop(self, p: Geometry) -> Schedule: ...

    @abc.abstractmethod
    def backward_loop(self, p: Geometry, needs: Needs) -> Schedule: ...

    def check_job(self, job: Job) -> Job:
        """Shrinks T and B, on which no code depends. Three steps leave one in the middle."""
        # With few units and few rows, a whole result may cancel, and have a large relative error.
        rows = self.check_rows if job.sizes.hidden >= 8 else MANY_ROWS
        sizes = job.sizes._replace(steps=1 if job.sizes.steps == 1 else 3, rows=rows)
        return job._replace(sizes=sizes, batch_first=False)

    def prepare(self, job: Job) -> CudaLauncher:
        p, its_card = Geometry(job), cast(card.Card, card.find(job.device))
        return CudaLauncher(its_card, p, self.forward(p), functools.partial(self.backward, p))

    def forward(self, p: Geometry) -> Schedule:
        loop = self.forward_loop(p)
        per_piece = PIECE_BYTES // p.element_bytes
        scratch = loop.scratch | {
            "weights": p.gate_lines * p.depth * p.element_bytes,
            "biases": p.padded_hidden * p.slots_bytes,
            "operands": p.positions * loop.operand_width * p.element_bytes,
        }
        boundaries = (p.steps + 1) * p.rows
        scratch |= {} if p.job.gradients else {"closed": boundaries}
        # The tables that `pack` has a thread for each item of.
        items = (p.gate_lines * p.depth + p.positions * p.padded_inputs) // per_piece
        items += p.padded_hidden + boundaries
        h_is_packed = loop.operand_width > p.padded_inputs
        items += ceil_div(p.rows, _STATE_ROWS) * p.padded_hidden if h_is_packed else 0
        items += transposed_pieces(p) if p.job.gradients and p.fits_on_chip else 0
        before = [common(p, "pack", items)]
        if self.projects:
            kernel = Kernel(program(p, "common"), "project", TILE_THREADS)
            before.append(Launch(kernel, tiles(p, p.positions)))
            scratch |= {} if p.job.gradients else {"slots": p.positions * p.hidden * p.slots_bytes}
        return loop._replace(launches=[*before, *loop.launches], scratch=scratch)

    def backward(self, p: Geometry, needs: Needs) -> Schedule:
        loop = self.backward_loop(p, needs)
        launches, width = list(loop.launches), p.gates * p.hidden
        from_x, from_h = Matrix("grad_from_x", width), Matrix(grad_from_h(p), width)
        scratch = loop.scratch | {"bias_partials": loop.partial_count * p.hidden * p.slots_bytes}
        scratch |= {m.array: p.positions * width * p.element_bytes for m in (from_x, from_h)}
        if needs.x:
            grad_x, w_ih = Matrix("grad_x", p.inputs), Matrix("w_ih", p.inputs)
            launches.append(Gemm(grad_x, from_x, w_ih, p.positions, p.inputs, width))
        if needs.weights:
            sums = "grad_weights" if p.job.dtype == torch.float32 else "weight_sums"
            for first, grad, source in (
                (0, from_x, Matrix("x", p.inputs)),
                (width * p.inputs, from_h, Matrix("saved_h", p.hidden)),
            ):
                part = Matrix(sums, source.stride, first, torch.float32)
                launches.append(Gemm(part, grad.t(), source, width, source.stride, p.positions))
            launches.append(common(p, "sum_biases", ceil_div(p.hidden, _BIAS_UNITS) * _THREADS))
            if sums == "weight_sums":
                scratch[sums] = width * (p.inputs + p.hidden) * FLOAT_BYTES
                launches.append(common(p, "round_weight_sums", width * (p.inputs + p.hidden)))
        return loop._replace(launches=launches, scratch=scratch)


def program(p: Geometry, file: str, **constants: int) -> Program:
    return Program(file, p.job.cell, p.job.precision, tuple(constants.items()))


def common(p: Geometry, name: str, threads: int) -> Launch:
    return Launch(Kernel(program(p, "common"), name, _THREADS), ceil_div(threads, _THREADS))


def tiles(p: Geometry, rows: int) -> int:
    return ceil_div(rows, TILE_ROWS) * (p.padded_hidden // TILE_UNITS)


def transposed_pieces(p: Geometry) -> int:
    return p.gate_lines * p.padded_hidden * p.element_bytes // PIECE_BYTES


def grad_from_h(p: Geometry) -> str:
    """Names the array that holds the gradients of the hidden state's products."""
    return "grad_from_h" if p.cell.splits_products else "grad_from_x"
