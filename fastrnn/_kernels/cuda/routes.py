"""The five routes: what each serves, when it is preferred, its scratch memory and its launches.

The geometry of each is that of its `.cu` file. The limits in `is_preferred` come from counting
cycles and bytes, and not from timing: see docs/kernels.md.
"""

import abc

import torch

from fastrnn._kernels.cuda import route
from fastrnn._kernels.cuda.arguments import FLOAT_BYTES, Geometry
from fastrnn._kernels.cuda.card import Card
from fastrnn._kernels.cuda.programs import Kernel
from fastrnn._kernels.cuda.route import Route
from fastrnn._kernels.cuda.schedule import Gemm, Launch, Matrix, Needs, Schedule
from fastrnn._kernels.gpu import ceil_div


class _Persistent(Route):
    """One launch for all steps, with the recurrent weights on chip."""

    projects = True
    block_rows: int
    partial_rows: int

    def serves(self, p: Geometry) -> bool:
        return p.fits_on_chip

    def forward_loop(self, p: Geometry) -> Schedule:
        return Schedule([self._launch(p, "forward")], {}, operand_width=p.padded_inputs)

    def backward_loop(self, p: Geometry, needs: Needs) -> Schedule:
        partials = ceil_div(p.rows, self.partial_rows)
        return Schedule([self._launch(p, "backward")], {}, partial_count=partials)

    def kernel(self, p: Geometry, direction: str, **constants: int) -> Kernel:
        program = route.program(p, self.name, HIDDEN=p.padded_hidden, **constants)
        return Kernel(program, f"{self.name}_{direction}", threads=2 * p.padded_hidden)

    def _launch(self, p: Geometry, direction: str) -> Launch:
        return Launch(self.kernel(p, direction), ceil_div(p.rows, self.block_rows))


class Row(_Persistent):
    name, block_rows, partial_rows, check_rows = "row", 1, 1, 7

    def is_preferred(self, p: Geometry, its_card: Card) -> bool:
        """Holds while a multiprocessor's rows, one by one, beat 8 rows on its tensor cores."""
        if its_card.has_fast_tensor_cores:
            rows = 4 if p.job.precision == "float32" else 1  # which takes three `mma`s for one
            return p.rows <= rows * its_card.multiprocessors
        return p.job.precision == "float32" or p.rows <= 2 * its_card.multiprocessors

    def kernel(self, p: Geometry, direction: str, **constants: int) -> Kernel:
        fours = p.gate_lines // 8  # of weights, for each thread
        # 192 of its 255 registers can hold them, or fewer if others pass through.
        kept = fours if fours <= 48 else 42
        kernel = super().kernel(p, direction, FOURS=kept)
        return kernel._replace(shared_bytes=(fours - kept) * 4 * FLOAT_BYTES * kernel.threads)


class Resident(_Persistent):
    name, block_rows, partial_rows = "resident", 8, 2

    def serves(self, p: Geometry) -> bool:
        """Limits true float32 to H=32, since it takes two registers for each weight."""
        return p.fits_on_chip and (p.job.precision != "float32" or p.hidden <= 32)


class _Stepwise(Route):
    """One launch for each step, whose blocks share out the units as well as the rows."""

    threads: int
    partial_rows: int

    @abc.abstractmethod
    def blocks(self, p: Geometry) -> int: ...

    def forward_loop(self, p: Geometry) -> Schedule:
        launches = [each for step in range(p.steps) for each in self.forward_step(p, step)]
        return Schedule(launches, self._carries(p), operand_width=p.depth)

    def backward_loop(self, p: Geometry, needs: Needs) -> Schedule:
        boundaries = range(p.steps, -1 if needs.state else 0, -1)
        launches = [each for boundary in boundaries for each in self.backward_step(p, boundary)]
        return Schedule(launches, self._carries(p), partial_count=self.partials(p))

    def forward_step(self, p: Geometry, step: int) -> list[Launch | Gemm]:
        return [self._launch(p, "forward", step)]

    def backward_step(self, p: Geometry, boundary: int) -> list[Launch | Gemm]:
        return [self._launch(p, "backward", boundary)]

    def partials(self, p: Geometry) -> int:
        return ceil_div(p.rows, self.partial_rows)

    def _launch(self, p: Geometry, direction: str, step: int) -> Launch:
        kernel = Kernel(route.program(p, self.name), f"{self.name}_{direction}", self.threads)
        return Launch(kernel, self.blocks(p), step)

    def _carries(self, p: Geometry) -> dict[str, int]:
        return {"carries": p.rows * p.hidden * FLOAT_BYTES} if p.cell.carries else {}


class _Fused(_Stepwise):
    """A stepwise route whose kernels make the recurrent product too, from packed operands."""

    def backward_loop(self, p: Geometry, needs: Needs) -> Schedule:
        loop = super().backward_loop(p, needs)
        loop.scratch["operands"] = 2 * p.rows * p.gate_lines * p.element_bytes
        if not p.fits_on_chip and len(loop.launches) > 1:  # the first makes no product
            loop.scratch["transposed"] = p.padded_hidden * p.gate_lines * p.element_bytes
            loop.launches.insert(0, route.common(p, "transpose", route.transposed_pieces(p)))
        return loop


class Skinny(_Fused):
    name, threads, partial_rows, check_rows, projects = "skinny", 256, 1, 19, True
    _UNITS, _ROWS = 8, 16

    def is_preferred(self, p: Geometry, its_card: Card) -> bool:
        """Holds while a multiprocessor has no more to do than six blocks of H=256. Until then,
        reading all weights again for each 16 rows beats the few blocks of a larger tile."""
        blocks = self.blocks(p) / its_card.multiprocessors
        is_short = blocks <= 6 and blocks * p.padded_hidden <= 6 * 256
        return p.steps > 1 and (p.rows <= self._ROWS or is_short)

    def blocks(self, p: Geometry) -> int:
        return ceil_div(p.rows, self._ROWS) * (p.padded_hidden // self._UNITS)


class Tile(_Fused):
    name, threads = "tile", route.TILE_THREADS

    def is_preferred(self, p: Geometry, its_card: Card) -> bool:
        """Holds while sums on chip, and one launch a step, outweigh cuBLAS's faster product.

        In a data centre `mma.sync` reaches some 60% of the peak. On an RTX card it can reach all of
        it, but true float32 then takes three times as long as cuBLAS's plain multiply-adds.
        """
        if its_card.has_fast_tensor_cores:
            return p.hidden <= 256 and p.inputs <= 512
        fills_the_card = 2 * self.blocks(p) >= its_card.multiprocessors
        return p.job.precision != "float32" and p.hidden <= (512 if fills_the_card else 256)

    def blocks(self, p: Geometry) -> int:
        return route.tiles(p, p.rows)

    def partials(self, p: Geometry) -> int:
        """Counts the biases' partial sums, of which each thread makes one for its 8 rows."""
        return ceil_div(p.rows, route.TILE_ROWS) * route.TILE_ROWS // 8


class Cublas(_Stepwise):
    """Leaves each step's product to cuBLAS. On packed operands, its use of tf32 changes nothing."""

    name, threads, partial_rows = "cublas", 128, 4

    def blocks(self, p: Geometry) -> int:
        return ceil_div(p.rows, self.partial_rows) * ceil_div(p.padded_hidden, self.threads)

    def forward_loop(self, p: Geometry) -> Schedule:
        loop = super().forward_loop(p)
        loop.scratch["products"] = len(self._depths(p)) * p.rows * p.gate_lines * FLOAT_BYTES
        return loop

    def backward_loop(self, p: Geometry, needs: Needs) -> Schedule:
        loop = super().backward_loop(p, needs)
        loop.scratch["products"] = p.rows * p.hidden * FLOAT_BYTES
        return loop

    def forward_step(self, p: Geometry, step: int) -> list[Launch | Gemm]:
        gemms = []
        for index, (first, depth) in enumerate(self._depths(p)):
            sums = Matrix("products", p.gate_lines, index * p.rows * p.gate_lines, torch.float32)
            rows = Matrix(
                "operands", p.depth * p.row_stride, p.depth * step * p.step_stride + first
            )
            weights = Matrix("weights", p.depth, first)
            gemms.append(Gemm(sums, rows, weights.t(), p.rows, p.gate_lines, depth))
        return [*gemms, *super().forward_step(p, step)]

    def backward_step(self, p: Geometry, boundary: int) -> list[Launch | Gemm]:
        width, cells = p.gates * p.hidden, super().backward_step(p, boundary)
        if boundary == p.steps:
            return cells
        grads = Matrix(route.grad_from_h(p), width * p.row_stride, width * boundary * p.step_stride)
        products = Matrix("products", p.hidden, dtype=torch.float32)
        return [Gemm(products, grads, Matrix("w_hh", p.hidden), p.rows, p.hidden, width), *cells]

    def _depths(self, p: Geometry) -> list[tuple[int, int]]:
        """Lists the first column and the depth of each product of a step."""
        if p.cell.splits_products:
            return [(0, p.padded_inputs), (p.padded_inputs, p.padded_hidden)]
        return [(0, p.depth)]


ROUTES = (Row(), Resident(), Skinny(), Tile(), Cublas())
