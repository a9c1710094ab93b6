"""Sizes the teams of `csrc/cuda/kernels/team.cuh`, and names their kernels.

A block of 8 warps holds some lines of the weights in its registers, 32 lines to a warp. More lines
make a smaller team, whose members read the same rows fewer times. Fewer lines spread a few rows
over more multiprocessors.
"""

from typing import NamedTuple

from fastrnn._kernels.cuda import programs
from fastrnn._kernels.cuda.arguments import FLOAT_BYTES, PIECE_BYTES, SLAB_BYTES, Geometry, padded
from fastrnn._kernels.cuda.programs import Kernel
from fastrnn._kernels.gpu import ceil_div

MOST_HIDDEN = 1024  # in float32, the weights of 8 such units fill half of a block's registers
COUNTER_BYTES = 128  # `kCounterStride`
_THREADS, _LINES, _FEW_ROWS = 256, (32, 64, 128), 8
# Of a thread's 255 registers, the weights and the rows on their way to a tile may take 180. Beyond
# that the compiler spills. One matrix may have 8 slabs.
_MOST_REGISTERS, _SLAB_REGISTERS, _MOST_SLABS = 180, 16, 8


class Shape(NamedTuple):
    """The lines of the weights that a block holds, and the rows of its tile."""

    p: Geometry
    lines: int
    rows: int

    @staticmethod
    def of(p: Geometry) -> "Shape":
        """Returns the narrowest shape at which all tiles run at once, or else the widest."""
        for shape in _able_shapes(p):
            if ceil_div(p.rows, shape.rows) * shape.team_size <= p.card.multiprocessors:
                return shape
        return Shape.widest(p)

    @staticmethod
    def widest(p: Geometry) -> "Shape":
        return _for_many_rows(p, _able_shapes(p)[-1].lines)

    @staticmethod
    def of_projection(p: Geometry) -> "Shape":
        return _for_many_rows(p, _LINES[-1])

    @property
    def units(self) -> int:
        return self.lines // (4 if self.p.cell.slots == 3 else self.p.cell.slots)

    @property
    def team_size(self) -> int:
        return ceil_div(self.p.hidden, self.units)

    @property
    def holds_both(self) -> bool:
        """Whether w_ih fits the registers beside w_hh."""
        registers = self._registers(self.p.inputs) + self._registers(self.p.hidden)
        return registers <= _MOST_REGISTERS and self._slabs(self.p.inputs) <= _MOST_SLABS

    @property
    def partials_bytes(self) -> int:
        """The size of one step's partial gradients of h."""
        return self.p.rows * self._partials_width**2 // self.units * FLOAT_BYTES

    @property
    def bias_partials(self) -> int:
        """The lines of `bias_partials` that a team fills."""
        return min(self.rows, _THREADS // self.units)

    def project(self) -> Kernel:
        return self._kernel("project", **self._input_constants())

    def forward(self) -> Kernel:
        return self._kernel(
            "team_forward",
            **self._input_constants(),
            HIDDEN_SLABS=self._slabs(self.p.hidden),
            ALIGNED_HIDDEN=self.is_whole(self.p.hidden),
            HOLDS_BOTH=self.holds_both,
        )

    def backward(self) -> Kernel:
        aligned = self.is_whole(self.p.hidden)
        return self._kernel("team_backward", HIDDEN=self._partials_width, ALIGNED_HIDDEN=aligned)

    def teams(self, kernel: Kernel, rows: int) -> dict[str, int]:
        """Shares out the rows among as many teams as the card runs at once, or gives all to one."""
        most = max(programs.blocks_at_once(self.p.card, kernel) // self.team_size, 1)
        team_rows = padded(ceil_div(rows, most), self.rows)
        teams = ceil_div(rows, team_rows)
        return {"teams": teams, "team_size": self.team_size, "team_rows": team_rows}

    def is_whole(self, columns: int) -> bool:
        """Tells whether a line consists of whole pieces, which the kernels then load as such."""
        return columns * self.p.element_bytes % PIECE_BYTES == 0

    @property
    def _partials_width(self) -> int:
        return padded(self.p.hidden, max(self.units, 64))  # `kHidden`

    def _slabs(self, depth: int) -> int:
        """Counts a warp's slabs of a matrix. Warps that share their lines share out the depth."""
        return ceil_div(depth * self.p.element_bytes, _THREADS // self.lines * SLAB_BYTES)

    def _registers(self, depth: int) -> int:
        """Counts a thread's registers for a matrix and for its part of a tile's rows."""
        slabs = self._slabs(depth)
        row_bytes = slabs * _THREADS // self.lines * SLAB_BYTES
        load_bytes = FLOAT_BYTES if self.is_whole(depth) else self.p.element_bytes
        return slabs * _SLAB_REGISTERS + self.rows * row_bytes // load_bytes // _THREADS

    def _input_constants(self) -> dict[str, int]:
        slabs = self._slabs(self.p.inputs)
        sweeps = ceil_div(slabs, _MOST_SLABS)
        aligned = self.is_whole(self.p.inputs)
        return {"INPUT_SLABS": ceil_div(slabs, sweeps), "ALIGNED_INPUTS": aligned}

    def _kernel(self, name: str, **constants: int) -> Kernel:
        program = self.p.program(name, LINES=self.lines, ROWS=self.rows, **constants)
        return Kernel(program, name, _THREADS)


def _able_shapes(p: Geometry) -> list[Shape]:
    shapes = [Shape(p, lines, _FEW_ROWS) for lines in _LINES]
    return [shape for shape in shapes if shape._slabs(p.hidden) <= _MOST_SLABS]


def _for_many_rows(p: Geometry, lines: int) -> Shape:
    """Doubles the tile where the registers allow: true float32 has four times the sums."""
    doubles = p.hidden <= 256 and p.precision != "float32"
    return Shape(p, lines, 2 * _FEW_ROWS if doubles else _FEW_ROWS)
