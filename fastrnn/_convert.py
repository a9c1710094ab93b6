"""`convert`: turns torch's recurrent layers in a model into ours."""

import warnings
from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from fastrnn._layers import Layer
from fastrnn.modules import GRU, LSTM, RNN

_Model = TypeVar("_Model", bound=nn.Module)
_OURS: dict[type, type] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}


def convert(model: _Model) -> _Model:
    """Turns every `nn.LSTM`, `nn.GRU` and `nn.RNN` in `model` into fastrnn's, in place.

    Each layer stays the same object, and only its class changes. It keeps its parameters, shapes,
    hooks and parametrizations, so an optimizer built earlier still works. A subclass of torch's
    layers may compute something else, so it is left alone with a warning.

    Args:
        model: any module, or such a layer itself.

    Returns:
        `model`.

    Example:
        >>> import torch, fastrnn
        >>> lstm = fastrnn.convert(torch.nn.LSTM(4, 8))
        >>> out, (h, c) = lstm(torch.randn(6, 2, 4), done=torch.zeros(6, 2))
        >>> out.shape
        torch.Size([6, 2, 8])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, found {type(model).__name__}")
    for name, layer in model.named_modules():
        ours = next((ours for theirs, ours in _OURS.items() if isinstance(layer, theirs)), None)
        if ours is None or isinstance(layer, Layer):
            continue
        kind = parametrize.type_before_parametrizations(layer)
        if kind not in _OURS:
            warnings.warn(
                f"fastrnn.convert left {name or 'the model'!r} alone, since {kind.__name__} is a "
                f"subclass of torch's layer: derive it from fastrnn.{ours.__name__} instead",
                stacklevel=2,
            )
            continue
        if kind is not type(layer):  # torch keeps parametrisations on a subclass of their own
            ours = type(type(layer).__name__, (ours,), dict(vars(type(layer))))
        layer.__class__ = ours
        layer.backend = "auto"
    return model
