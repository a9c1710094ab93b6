"""Finds an algorithm's models, and judges whether they take whole rows."""

from torch import nn

from fastrnn import _torch_private
from fastrnn._rl.adapters import is_users, serve_wrappers
from fastrnn._rl.trial import Way, discrepancy
from fastrnn.rsl_rl._memory import Memory


def models(algorithm: object) -> nn.ModuleDict:
    """Returns every module that the algorithm holds, whatever its version or class."""
    found = nn.ModuleDict()
    # `add_module` would refuse names such as "values". Public names are added first.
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
    """Checks that a model gives the same results when called in rsl_rl's way and in ours.

    A user's model may change its behaviour during training, so it is checked at every update. A
    stock model is checked only when its modules change. After one discrepancy, the verdict is
    final.
    """

    def __init__(self) -> None:
        self._compared: list[tuple[int, bool, str]] = []
        self._found: str | None = None

    def discrepancy(self, model: nn.Module, stock: Way, ours: Way) -> str | None:
        parts = [(id(p), p.training, p.extra_repr()) for p in model.modules() if p is not model]
        if not self._found and (parts != self._compared or has_users_code(model)):
            self._compared, self._found = parts, discrepancy(model, stock, ours)
        return self._found
