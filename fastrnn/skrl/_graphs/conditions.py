"""What a graph holds fixed without being given it: addresses, and numbers that live in Python."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

_NUMBERS = (bool, int, float)


class Conditions(list[tuple[str, Any]]):
    """Pairs of a name and a value. They are gathered anew before each replay."""

    def add_tensors(self, name: str, tensors: Iterable[Tensor | None]) -> None:
        found = [t for t in tensors if isinstance(t, Tensor) and not nn.parameter.is_lazy(t)]
        self.append((name, [(tensor.data_ptr(), tensor.requires_grad) for tensor in found]))

    def add_modules(self, roots: Iterable[object]) -> None:
        """With their public numbers, such as a mode, a dropout rate or a scale of noise."""
        for root in dict.fromkeys(root for root in roots if isinstance(root, nn.Module)):
            modules = list(root.modules())
            for module in modules:
                self.extend(
                    (name, value)
                    for name, value in vars(module).items()
                    if type(value) is float or (type(value) in _NUMBERS and name[0] != "_")
                )
            self.add_tensors("a weight", (p for m in modules for p in m._parameters.values()))
            self.add_tensors("a buffer", (b for m in modules for b in m._buffers.values()))

    def change_from(self, earlier: "Conditions") -> str | None:
        if self == earlier:
            return None
        name = next(pair[0] for pair in (*self, *earlier) if (pair in self) != (pair in earlier))
        return f"each call sets {name if ' ' in name else repr(name)} anew, which no replay would"
