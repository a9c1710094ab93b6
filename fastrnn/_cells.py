"""Describes each built-in cell, for the code around its arithmetic.

The arithmetic is in `_kernels/reference.py`, `csrc/cells.h` and `triton/kernels/cells.py`. Calls
carry a cell's name and not its record, since registered ops and TorchScript take only the name.
"""

from typing import Any, NamedTuple


class Cell(NamedTuple):
    name: str  # as torch's function, and as its module's `mode` in lower case
    gates: int  # a weight has gates * H rows
    states: int  # h alone, or h and c
    slots: int  # the sums that a kernel keeps for a hidden unit, and then saves for backward
    carries: bool  # the last state also reaches the next step without a product
    module: str  # the class, in `torch.nn` and in `fastrnn`
    options: tuple[tuple[str, str], ...] = ()  # the keywords that make that class this cell
    smooth: bool = True  # if not, a rounding error near a kink changes a gradient by a whole term

    @property
    def splits_products(self) -> bool:
        """Whether some gate keeps its product with h apart from its product with x."""
        return self.slots > self.gates

    def build(self, package: Any, *args: Any, **kwargs: Any) -> Any:
        """Builds a layer of this cell, from `torch.nn` or from `fastrnn`."""
        return getattr(package, self.module)(*args, **dict(self.options), **kwargs)


CELLS = {
    cell.name: cell
    for cell in (
        Cell("lstm", gates=4, states=2, slots=4, carries=True, module="LSTM"),
        Cell("gru", gates=3, states=1, slots=4, carries=True, module="GRU"),
        Cell("rnn_tanh", gates=1, states=1, slots=1, carries=False, module="RNN",
             options=(("nonlinearity", "tanh"),)),
        Cell("rnn_relu", gates=1, states=1, slots=1, carries=False, module="RNN",
             options=(("nonlinearity", "relu"),), smooth=False),
    )
}  # fmt: skip


def cell_named(name: str) -> Cell:
    if name not in CELLS:
        raise ValueError(f"expected the cell to be one of {', '.join(CELLS)}, found {name!r}")
    return CELLS[name]
