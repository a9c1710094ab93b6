"""The five routes: what each serves, when it is preferred, its scratch memory and its launches.

The geometry of each is that of its `.cu` file. The limits in `is_preferred` come from counting
cycles and bytes, and not from timing.
"""

import itertools

import torch

from fastrnn._kernels.contract import Job
from fastrnn._kernels.cuda import route, teams
from fastrnn._kernels.cuda.arguments import FLOAT_BYTES, Geometry
from fastrnn._kernels.cuda.programs import Kernel
from fastrnn._kernels.cuda.route import Route, Table
from fastrnn._kernels.cuda.schedule import Gemm, Launch, Matrix, Needs, Schedule
from fastrnn._kernels.cuda.teams import Shape
from fastrnn._kernels.gpu import ceil_div


class _Persistent(Route):
    """One launch for all steps, in which each block holds all the recurrent weights."""

    block_rows: int
    partial_rows: int

    def serves(self, p: Geometry) -> bool:
        return p.fits_on_chip

    def forward(self, p: Geometry) -> Schedule:
        shape = Shape.of_projection(p)
        sizes = shape.teams(shape.project(), p.positions)
        project = Launch(shape.project(), sizes["teams"] * shape.team_size)
        tables = Table.WEIGHTS | Table.BOUNDARIES
        pack = route.pack(p, tables | Table.TRANSPOSED if p.job.gradients else tables)
        scratch = {"weights": p.gate_lines * p.padded_hidden * p.element_bytes}
        scratch |= _unless_saved(p, "closed", "slots")
        aligned = ("x", "w_ih") if shape.is_whole(p.inputs) else ()
        return Schedule([pack, project, self._launch(p, "forward")], scratch, sizes, aligned)

    def backward_loop(self, p: Geometry, needs: Needs) -> Schedule:
        partials = ceil_div(p.rows, self.partial_rows)
        return Schedule([self._launch(p, "backward")], {}, {"partial_count": partials})

    def kernel(self, p: Geometry, direction: str, **constants: int) -> Kernel:
        program = p.program(self.name, HIDDEN=p.padded_hidden, **constants)
        return Kernel(program, f"{self.name}_{direction}", threads=2 * p.padded_hidden)

    def _launch(self, p: Geometry, direction: str) -> Launch:
        return Launch(self.kernel(p, direction), ceil_div(p.rows, self.block_rows))


class Row(_Persistent):
    name, block_rows, partial_rows, check_rows = "row", 1, 1, 7

    def is_preferred(self, p: Geometry) -> bool:
        """Holds while a multiprocessor's rows, one by one, beat 8 rows on its tensor cores."""
        if p.card.has_fast_tensor_cores:
            rows = 4 if p.precision == "float32" else 1  # which takes three `mma`s for one
            return p.rows <= rows * p.card.multiprocessors
        return p.precision == "float32" or p.rows <= 2 * p.card.multiprocessors

    def kernel(self, p: Geometry, direction: str, **constants: int) -> Kernel:
        fours = p.gate_lines // 8  # of weights, for each thread
        # 192 of its 255 registers can hold them, or fewer if others pass through.
        # sm_75 needs 49 in registers, for the rest to fit its 64 KiB.
        kept = fours if fours <= 48 else 42 if p.card.arch >= 80 else 49
        kernel = super().kernel(p, direction, FOURS=kept)
        return kernel._replace(shared_bytes=(fours - kept) * 4 * FLOAT_BYTES * kernel.threads)


class Resident(_Persistent):
    name, block_rows, partial_rows = "resident", 8, 2

    def serves(self, p: Geometry) -> bool:
        """Limits true float32, which takes tf32's `mma` and two registers a weight, to H=32."""
        has_room = p.precision != "float32" or (p.hidden <= 32 and p.card.has_tf32_and_bfloat16)
        return p.fits_on_chip and has_room


class Stepwise(Route):
    """Teams of blocks, launched for each step: for one step, or a card too small for a team."""

    name = "stepwise"
    _SMALL_TEAM, _MOST_PARTIALS_BYTES = 8, 1 << 29
    # Members exchange a step's h through L2, which moves these bytes in the time that the cublas
    # route needs for a step's two launches and weights, or for packing the weights as well.
    _BYTES_OF_A_STEP, _BYTES_OF_A_CALL = 24 << 20, 128 << 20

    def serves(self, p: Geometry) -> bool:
        if p.hidden > teams.MOST_HIDDEN:
            return False
        return not p.job.gradients or Shape.of(p).partials_bytes <= self._MOST_PARTIALS_BYTES

    def is_preferred(self, p: Geometry) -> bool:
        """Holds for few rows, and for any rows while a team is small and its input not deep."""
        shape = Shape.of(p)
        if shape.team_size <= self._SMALL_TEAM and p.inputs <= 512:
            return True
        depth = p.hidden if shape.holds_both else max(p.inputs, p.hidden)
        exchanged = p.rows * shape.team_size * depth * FLOAT_BYTES
        return exchanged <= (self._BYTES_OF_A_STEP if p.steps > 1 else self._BYTES_OF_A_CALL)

    def check_job(self, job: Job) -> Job:
        """Fills the card with teams of the job's shape. The widest get two tiles each."""
        p = Geometry(job)
        shape = Shape.of(p)
        tiles = max(p.card.multiprocessors // shape.team_size, 1)
        tiles *= 2 if shape == Shape.widest(p) else 1
        small = super().check_job(job)
        return small._replace(sizes=small.sizes._replace(rows=tiles * shape.rows - 3))

    def forward(self, p: Geometry) -> Schedule:
        shape = Shape.of(p)
        loop = self._loop(shape, shape.forward(), range(p.steps + 1))
        tables = Table.COUNTERS if "counters" in loop.scratch else Table.NONE
        tables |= Table.STATE | Table.BOUNDARIES if p.job.gradients else Table.NONE
        before = [route.pack(p, tables, loop.sizes["teams"])] if tables else []
        if p.steps > 1:
            loop.scratch.update(_carries(p))
        if not shape.holds_both:
            loop.scratch.update(_unless_saved(p, "slots"))
        aligned: tuple[str, ...] = ("x", "w_ih") if shape.is_whole(p.inputs) else ()
        aligned += ("h0", "w_hh") if shape.is_whole(p.hidden) else ()
        return loop._replace(launches=[*before, *loop.launches], aligned=aligned)

    def backward_loop(self, p: Geometry, needs: Needs) -> Schedule:
        shape = Shape.of(p)
        loop = self._loop(shape, shape.backward(), range(p.steps, -2 if needs.state else -1, -1))
        if "counters" in loop.scratch:
            loop.launches.insert(0, route.common(p, "clear_counters", loop.sizes["teams"]))
        loop.scratch.update(_carries(p), partials=min(p.steps, 2) * shape.partials_bytes)
        loop.sizes["partial_count"] = loop.sizes["teams"] * shape.bias_partials
        return loop._replace(aligned=("w_hh",) if shape.is_whole(p.hidden) else ())

    def cuts(self, steps: range) -> list[int]:
        """Returns those of `steps` at which a launch begins or ends."""
        return list(steps)

    def _loop(self, shape: Shape, kernel: Kernel, steps: range) -> Schedule:
        sizes = shape.teams(kernel, shape.p.rows)
        spans = list(itertools.pairwise(self.cuts(steps)))
        launches: list[Launch | Gemm] = [
            Launch(kernel, sizes["teams"] * shape.team_size, first, last, abs(last - first) > 1)
            for first, last in spans
        ]
        meets = len(spans) < len(steps) - 1
        scratch = {"counters": sizes["teams"] * teams.COUNTER_BYTES} if meets else {}
        return Schedule(launches, scratch, sizes)


class Team(Stepwise):
    """The same kernels in one cooperative launch, in which a team's members meet once a step."""

    name = "team"
    in_steps = Stepwise()

    def serves(self, p: Geometry) -> bool:
        can_meet = p.steps > 1 and super().serves(p)
        return can_meet and Shape.of(p).team_size <= p.card.multiprocessors

    def cuts(self, steps: range) -> list[int]:
        return [steps[0], steps[-1]]


class Cublas(Route):
    """Leaves each step's product to cuBLAS. On packed operands, its use of tf32 changes nothing."""

    name = "cublas"
    _THREADS, _ROWS = 128, 4  # as in cublas.cu

    def forward(self, p: Geometry) -> Schedule:
        tables = Table.STATE | Table.WEIGHTS | Table.INPUTS | Table.BOUNDARIES
        launches: list[Launch | Gemm] = [route.pack(p, tables)]
        for step in range(p.steps):
            launches += [*self._forward_products(p, step), self._cells(p, "forward", step)]
        scratch = _carries(p) | _unless_saved(p, "closed")
        scratch["weights"] = p.gate_lines * p.depth * p.element_bytes
        scratch["operands"] = p.positions * p.depth * p.element_bytes
        scratch["products"] = len(self._depths(p)) * p.rows * p.gate_lines * FLOAT_BYTES
        return Schedule(launches, scratch, {"packed_inputs": p.padded_inputs})

    def backward_loop(self, p: Geometry, needs: Needs) -> Schedule:
        launches: list[Launch | Gemm] = [self._cells(p, "backward", p.steps)]
        for step in range(p.steps - 1, -1 if needs.state else 0, -1):
            launches += [self._backward_product(p, step), self._cells(p, "backward", step)]
        scratch = _carries(p) | {"products": p.rows * p.hidden * FLOAT_BYTES}
        return Schedule(launches, scratch, {"partial_count": ceil_div(p.rows, self._ROWS)})

    def _cells(self, p: Geometry, direction: str, step: int) -> Launch:
        kernel = Kernel(p.program(self.name), f"{self.name}_{direction}", self._THREADS)
        blocks = ceil_div(p.rows, self._ROWS) * ceil_div(p.padded_hidden, self._THREADS)
        return Launch(kernel, blocks, step)

    def _forward_products(self, p: Geometry, step: int) -> list[Gemm]:
        gemms = []
        for index, (first, depth) in enumerate(self._depths(p)):
            sums = Matrix("products", p.gate_lines, index * p.rows * p.gate_lines, torch.float32)
            rows = Matrix(
                "operands", p.depth * p.row_stride, p.depth * step * p.step_stride + first
            )
            weights = Matrix("weights", p.depth, first)
            gemms.append(Gemm(sums, rows, weights.t(), p.rows, p.gate_lines, depth))
        return gemms

    def _backward_product(self, p: Geometry, step: int) -> Gemm:
        width = p.gates * p.hidden
        grads = Matrix(route.grad_from_h(p), width * p.row_stride, width * step * p.step_stride)
        products = Matrix("products", p.hidden, dtype=torch.float32)
        return Gemm(products, grads, Matrix("w_hh", p.hidden), p.rows, p.hidden, width)

    def _depths(self, p: Geometry) -> list[tuple[int, int]]:
        """Lists the first column and the depth of each product of a step."""
        if p.cell.splits_products:
            return [(0, p.padded_inputs), (p.padded_inputs, p.padded_hidden)]
        return [(0, p.depth)]


def _carries(p: Geometry) -> dict[str, int]:
    return {"carries": p.rows * p.hidden * FLOAT_BYTES} if p.cell.carries else {}


def _unless_saved(p: Geometry, *arrays: str) -> dict[str, int]:
    """Returns the scratch for arrays that a job with gradients has among its saved ones."""
    sizes = {"closed": (p.steps + 1) * p.rows, "slots": p.positions * p.hidden * p.slots_bytes}
    return {} if p.job.gradients else {name: sizes[name] for name in arrays}


ROUTES = (Row(), Resident(), Team(), Team.in_steps, Cublas())
