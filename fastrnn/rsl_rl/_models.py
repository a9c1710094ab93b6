"""Finds an algorithm's models, and judges whether they take whole rows."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from fastrnn import _torch_private
from fastrnn._rl.adapters import serve_wrappers
from fastrnn._rl.trial import Way, discrepancy
from fastrnn.rsl_rl._memory import Memory

_LIBRARIES = {"builtins", "fastrnn", "rsl_rl", "torch", "typing"}


def models(algorithm: object) -> nn.ModuleDict:
    """Every module that the algorithm holds, whatever its version or its class."""
    found = nn.ModuleDict()
    # Not by `add_module`, which refuses names such as "values". Public names come first.
    for name, value in sorted(vars(algorithm).items(), key=lambda item: item[0].startswith("_")):
        if isinstance(value, nn.Module):
            _torch_private.children_of(found)[name] = value
    return found


def serve_memories(algorithm: object) -> list[Memory]:
    return serve_wrappers(models(algorithm), Memory, "the algorithm", "rsl_rl")


def is_users(instance: object) -> bool:
    """Whether any of its classes, or a function set on it, may be a user's code."""
    packages = {kind.__module__.partition(".")[0] for kind in type(instance).__mro__}
    return not packages <= _LIBRARIES or any(
        callable(value) and hasattr(type(instance), name) for name, value in vars(instance).items()
    )


def has_users_code(model: nn.Module) -> bool:
    return any(
        any(_torch_private.hooks_of_module(part)) or is_users(part)
        for part in model.modules()
        if not hasattr(part, "_orig_mod")  # torch.compile's wrapper sets its own forward
    )


def is_defined_with(method: Any, kind: type) -> bool:
    """Whether `method` is still the one in the file of `kind`, and so no override or patch."""
    code = getattr(method, "__code__", None)
    return code is not None and code.co_filename == inspect.getfile(kind)


class Judge:
    """Compares rsl_rl's way of calling an algorithm's models with ours, and keeps the verdict.

    A user's code may change its behaviour as training goes on, so it is compared at every update.
    rsl_rl's own is compared when its modules change. The first discrepancy is final.
    """

    def __init__(self) -> None:
        self._compared: list[tuple[int, bool, str]] = []
        self._found: str | None = None

    def discrepancy(self, model: nn.Module, stock: Way, ours: Way) -> str | None:
        parts = [(id(p), p.training, p.extra_repr()) for p in model.modules() if p is not model]
        if not self._found and (parts != self._compared or has_users_code(model)):
            self._compared, self._found = parts, discrepancy(model, stock, ours)
        return self._found


@contextlib.contextmanager
def replaced(instance: object, **attributes: Any) -> Iterator[None]:
    """Sets attributes of `instance`, and then puts back what it had."""
    own = vars(instance)
    kept = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(kept)
