"""Finds an algorithm's models, and judges whether they take whole rows."""

from torch import nn

from fastrnn import _torch_private
from fastrnn._rl.adapters import is_users, serve_wrappers
from fastrnn._rl.trial import Way, discrepancy
from fastrnn.rsl_rl._memory import Memory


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


def has_users_code(model: nn.Module) -> bool:
    return any(
        any(_torch_private.hooks_of_module(part)) or is_users(part)
        for part in model.modules()
        if not hasattr(part, "_orig_mod")  # torch.compile's wrapper sets its own forward
    )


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
