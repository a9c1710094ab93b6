"""Lists the addresses and Python numbers that a graph holds fixed, other than its arguments."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from fastrnn._torch_private import buffers_of, children_of, parameters_of

_NUMBERS = {bool, int, float}


class Conditions(list[tuple[str, Any]]):
    """Pairs of a name and a value. A graph stays valid while the values stay the same."""

    def add_tensors(self, name: str, tensors: Iterable[Any]) -> None:
        self.append((name, list(map(_identity, tensors))))

    def add_modules(self, roots: Iterable[object]) -> None:
        """Adds the modules' weights, buffers and numbers, such as a mode or a dropout rate."""
        modules = modules_in(roots)
        self += [
            (name, value)
            for module in modules
            for name, value in vars(module).items()
            if type(value) in _NUMBERS and (name[0] != "_" or type(value) is float)
        ]
        self.add_tensors("a weight", [p for m in modules for p in parameters_of(m).values()])
        self.add_tensors("a buffer", [b for m in modules for b in buffers_of(m).values()])

    def change_from(self, earlier: "Conditions") -> str | None:
        """Returns the name of a condition that differs from `earlier`, or None."""
        differing = (pair for pair in (*self, *earlier) if (pair in self) != (pair in earlier))
        return None if self == earlier else next(differing, ["a setting"])[0]


def modules_in(roots: Iterable[object]) -> list[nn.Module]:
    """Lists all modules under `roots`, each once. `modules()` is slower, since it builds names."""
    modules = list(dict.fromkeys(root for root in roots if isinstance(root, nn.Module)))
    found = {None, *modules}
    for module in modules:
        for child in children_of(module).values():
            if child not in found:
                found.add(child)
                modules.append(child)
    return modules


def _identity(tensor: Tensor) -> tuple[int, bool] | None:
    try:
        return tensor.data_ptr(), tensor.requires_grad
    except (AttributeError, ValueError, RuntimeError):  # no tensor, a lazy one, or a sparse one
        return None
