"""Schedules the launches around a route's time loop, from `csrc/cuda/kernels/common.cu`."""

import abc
import enum
import functools

import torch

from fastrnn._kernels.contract import MANY_ROWS, Job
from fastrnn._kernels.cuda.arguments import FLOAT_BYTES, PIECE_BYTES, Geometry
from fastrnn._kernels.cuda.passes import CudaLauncher
from fastrnn._kernels.cuda.programs import Kernel
from fastrnn._kernels.cuda.schedule import Gemm, Launch, Matrix, Needs, Schedule
from fastrnn._kernels.gpu import ceil_div

_THREADS, _STATE_ROWS, _BIAS_UNITS = 256, 4, 8  # as in common.cu


class Table(enum.IntFlag):
    """The arrays that the kernel `pack` can fill. Nothing packed outlives its call's backward."""

    NONE = 0
    STATE = (
        enum.auto()
    )  # the state that enters the first step, wherever a route or backward reads it
    WEIGHTS = enum.auto()
    INPUTS = enum.auto()  # x in `operands`, and w_ih in `weights`
    SAVED_INPUTS = enum.auto()
    BOUNDARIES = enum.auto()
    TRANSPOSED = enum.auto()
    COUNTERS = enum.auto()


class Route(abc.ABC):
    """The base of a CUDA route. It adds the gradients of x and the weights to the time loop's."""

    name: str
    check_rows = MANY_ROWS

    def serves(self, p: Geometry) -> bool:
        return True

    def is_preferred(self, p: Geometry) -> bool:
        """Tells whether this route should be faster than those after it."""
        return True

    @abc.abstractmethod
    def forward(self, p: Geometry) -> Schedule: ...

    @abc.abstractmethod
    def backward_loop(self, p: Geometry, needs: Needs) -> Schedule: ...

    def check_job(self, job: Job) -> Job:
        """Shrinks T and B, on which no code depends. Three steps leave one in the middle."""
        # With few units and few rows, a whole result may cancel, and have a large relative error.
        rows = self.check_rows if job.sizes.hidden >= 8 else MANY_ROWS
        sizes = job.sizes._replace(steps=1 if job.sizes.steps == 1 else 3, rows=rows)
        return job._replace(sizes=sizes, batch_first=False)

    def prepare(self, job: Job) -> CudaLauncher:
        p = Geometry(job)
        return CudaLauncher(p, self.forward(p), functools.partial(self.backward, p))

    def backward(self, p: Geometry, needs: Needs) -> Schedule:
        loop = self.backward_loop(p, needs)
        launches, scratch, width = loop.launches, loop.scratch, p.gates * p.hidden
        scratch["bias_partials"] = loop.sizes["partial_count"] * p.hidden * p.slots_bytes
        for name in ("grad_from_x", grad_from_h(p)):
            scratch[name] = p.positions * width * p.element_bytes
        if needs.x:
            grad_x, w_ih = Matrix("grad_x", p.inputs), Matrix("w_ih", p.inputs)
            launches.append(
                Gemm(grad_x, Matrix("grad_from_x", width), w_ih, p.positions, p.inputs, width)
            )
        if needs.weights:
            products, blocks = _weights_products(p), ceil_div(p.hidden, _BIAS_UNITS)
            if products[0].c.array == "weight_sums":
                scratch["weight_sums"] = width * p.depth * FLOAT_BYTES
                blocks += width
            launches += [*products, common(p, "finish_gradients", blocks * _THREADS)]
        return loop


def pack(p: Geometry, tables: Table, teams: int = 0) -> Launch:
    """Launches `pack`, with a thread for each item of the tables. It also saves any copy of x."""
    tables |= Table.SAVED_INPUTS if p.job.gradients and p.saved_inputs else Table.NONE
    per_piece = PIECE_BYTES // p.element_bytes
    items = {
        Table.STATE: ceil_div(p.rows, _STATE_ROWS) * p.padded_hidden,
        Table.WEIGHTS: p.gate_lines * p.padded_hidden // per_piece,
        Table.INPUTS: (p.gate_lines + p.positions) * p.padded_inputs // per_piece,
        Table.SAVED_INPUTS: p.positions * p.padded_inputs // per_piece,
        Table.BOUNDARIES: (p.steps + 1) * p.rows,
        Table.TRANSPOSED: p.gate_lines * p.padded_hidden // per_piece,
        Table.COUNTERS: teams,
    }
    threads = sum(count for table, count in items.items() if table in tables)
    return common(p, "pack", threads)._replace(first=int(tables))


def common(p: Geometry, name: str, threads: int) -> Launch:
    return Launch(Kernel(p.program("common"), name, _THREADS), ceil_div(threads, _THREADS))


def grad_from_h(p: Geometry) -> str:
    """Names the array that holds the gradients of the hidden state's products."""
    return "grad_from_h" if p.cell.splits_products else "grad_from_x"


def _weights_products(p: Geometry) -> list[Gemm]:
    """Lists the products that give the gradients of w_ih and w_hh.

    One product for both reads the gates' gradients once, but its result must then be split, which
    reads and writes the weights' size. So it pays from twice as many positions as columns. In 16
    bits the results pass through `weight_sums` anyway, or cuBLAS might add partial sums in 16 bits.
    """
    width, halves = p.gates * p.hidden, p.job.dtype != torch.float32
    from_x, from_h = Matrix("grad_from_x", width).t(), Matrix(grad_from_h(p), width).t()
    sums, saved = Matrix("weight_sums", p.depth, 0, torch.float32), Matrix("saved_h", p.saved_width)
    if p.saved_inputs and (halves or p.positions >= 2 * p.depth):
        return [Gemm(sums, from_x, saved, width, p.saved_inputs + p.hidden, p.positions)]
    of_x = sums if halves else Matrix("grad_weights", p.inputs)
    of_h = sums._replace(first=p.padded_inputs)
    of_h = of_h if halves else Matrix("grad_weights", p.hidden, width * p.inputs)
    return [
        Gemm(of_x, from_x, Matrix("x", p.inputs), width, p.inputs, p.positions),
        Gemm(of_h, from_h, saved._replace(first=p.saved_inputs), width, p.hidden, p.positions),
    ]
