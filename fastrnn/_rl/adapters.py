"""Helpers that the adapters for other frameworks share.

Every adapter follows one rule: from the same seed, it learns the weights that its framework learns.
A network that would break the rule is left to the framework, with a warning that says why.
"""

import contextlib
import functools
import inspect
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from fastrnn import GRU, LSTM, RNN, convert

_LIBRARIES = {"abc", "builtins", "fastrnn", "rl_games", "rsl_rl", "torch", "typing"}
_declined: weakref.WeakSet[object] = weakref.WeakSet()


def decline(part: object, title: str, framework: str, reason: str) -> None:
    """Warns that `part` is left to the framework. It warns once for each `part`."""
    if part not in _declined:
        message = f"fastrnn leaves {title} to {framework}, at its speed: {reason}"
        warnings.warn(message, stacklevel=3)
        _declined.add(part)


def serve_layer(layer: nn.Module, title: str, framework: str) -> bool:
    """Turns `layer` into ours, or declines it. Returns whether it now takes masks."""
    if reason := _objection(layer):
        decline(layer, title, framework, reason)
        return False
    if not isinstance(layer, (LSTM, GRU, RNN)):
        convert(layer)
    return True


def _objection(layer: nn.Module) -> str | None:
    """Returns why one masked call of our layer cannot replace the framework's calls, or None."""
    kind = parametrize.type_before_parametrizations(layer)
    if kind not in (nn.LSTM, nn.GRU, nn.RNN, LSTM, GRU, RNN):
        return f"expected torch.nn.LSTM, GRU or RNN, found {kind.__name__}"
    for option in ("bidirectional", "batch_first"):
        if getattr(layer, option):
            return f"expected {option}=False, found True"
    if kind is not type(layer) and any(True for _ in layer.buffers()):
        return "expected no parametrisation with buffers, which may advance at each call, found one"
    if layer.dropout and layer.num_layers != 1:
        return (
            f"expected dropout=0, found {layer.dropout}, which would drop other units than the "
            "framework does, and with which a policy trains otherwise than it acts"
        )
    return None


def serve_wrappers(model: nn.Module, ours: type, title: str, framework: str) -> list[Any]:
    """Serves each recurrent layer that is the `rnn` of a wrapper, and declines the others.

    `ours` derives from the framework's wrapper. Returns the wrappers that are served.
    """
    served, (stock,) = [], ours.__bases__
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.RNNBase):
            continue
        wrapper = model.get_submodule(name.rpartition(".")[0])
        if not isinstance(wrapper, stock) or wrapper.rnn is not layer:
            found = f"found it in {type(wrapper).__name__}"
            reason = f"expected it to be the rnn of {framework}'s {stock.__name__}, {found}"
            decline(layer, f"{title}'s {name}", framework, reason)
        elif serve_layer(layer, f"{title}'s {name}", framework):
            insert_base(wrapper, ours)
            served.append(wrapper)
    return served


def insert_base(instance: Any, ours: type) -> None:
    """Inserts `ours` into the bases of `instance`, between the framework's class and any subclass.

    `ours` must derive from the framework's class. The user's methods still come first, and reach
    ours through `super()`. A pickle or a copy of `instance` has the class that it had before.
    """
    if not isinstance(instance, ours):
        instance.__class__ = _with_base(instance.__class__, ours)


@functools.cache
def _with_base(kind: type, ours: type) -> type:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return object.__new__, (kind,), *object.__reduce_ex__(self, 2)[2:]

    bases = (ours,) if issubclass(ours, kind) else (kind, ours)
    return type(kind.__name__, bases, {"__module__": kind.__module__, "__reduce_ex__": reduce})


def is_users(instance: object) -> bool:
    """Tells whether any class of `instance`, or any method set on it, may be a user's code."""
    packages = {kind.__module__.partition(".")[0] for kind in type(instance).__mro__}
    return not packages <= _LIBRARIES or any(
        callable(value) and hasattr(type(instance), name) for name, value in vars(instance).items()
    )


def is_defined_with(method: Any, kind: type) -> bool:
    """Tells whether `method` comes from the file that defines `kind`, and so is not overridden."""
    code = getattr(method, "__code__", None)
    return code is not None and code.co_filename == inspect.getfile(kind)


@contextlib.contextmanager
def replaced(instance: object, **attributes: Any) -> Iterator[None]:
    """Sets attributes of `instance` within the block, and restores them afterwards."""
    own = vars(instance)
    kept = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(kept)


def never_calls_its_base(instance: object, name: str) -> bool:
    """Tells whether the method `name` never mentions its own name, and so never calls `super`."""
    method = inspect.unwrap(getattr(instance, name))
    return hasattr(method, "__code__") and name not in method.__code__.co_names


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)
