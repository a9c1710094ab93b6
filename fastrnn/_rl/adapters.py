"""The rule that the adapters for other frameworks share, and their means of keeping it.

From one seed an adapter learns the weights that its framework learns. A network for which that
would not hold is left as it is, to train at the framework's speed, and a warning says why.
"""

import functools
import warnings
import weakref
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from fastrnn import GRU, LSTM, RNN, convert

_declined: weakref.WeakSet[object] = weakref.WeakSet()


def decline(part: object, title: str, framework: str, reason: str) -> None:
    """Warns, once for each `part`."""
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
    """Why one call of ours with a mask cannot replace a framework's calls of `layer`, or None."""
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
    """Puts `ours` between the framework's class, from which it derives, and any user's subclass.

    The user's methods still come first, and reach ours through `super()`. A pickle or a copy of
    `instance` has the class that it had before.
    """
    if not isinstance(instance, ours):
        instance.__class__ = _with_base(instance.__class__, ours)


@functools.cache
def _with_base(kind: type, ours: type) -> type:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return object.__new__, (kind,), *object.__reduce_ex__(self, 2)[2:]

    bases = (ours,) if issubclass(ours, kind) else (kind, ours)
    return type(kind.__name__, bases, {"__module__": kind.__module__, "__reduce_ex__": reduce})
