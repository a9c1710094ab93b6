"""The rule that the adapters for other frameworks share.

From one seed an adapter learns the weights that its framework learns. A network for which that
would not hold is left as it is, to train at the framework's speed, and a warning says why.
"""

import warnings

from torch import nn
from torch.nn.utils import parametrize

from fastrnn.modules import GRU, LSTM, RNN


def recurrent_layers(model: nn.Module) -> dict[str, nn.RNNBase]:
    return {name: part for name, part in model.named_modules() if isinstance(part, nn.RNNBase)}


def objection(layer: nn.Module) -> str | None:
    """Why one call of ours with a mask cannot replace a framework's calls of `layer`, or None."""
    kind = parametrize.type_before_parametrizations(layer)
    if kind not in (nn.LSTM, nn.GRU, nn.RNN, LSTM, GRU, RNN):
        return f"expected torch.nn.LSTM, GRU or RNN, found {kind.__name__}"
    for option in ("bidirectional", "batch_first"):
        if getattr(layer, option):
            return f"expected {option}=False, found True"
    if layer.dropout and layer.num_layers != 1:
        return (
            f"expected dropout=0, found {layer.dropout}, which would drop other units than the "
            "framework does, and with which a policy trains otherwise than it acts"
        )
    return None


def decline(what: str, framework: str, reason: str) -> None:
    warnings.warn(f"fastrnn leaves {what} to {framework}, at its speed: {reason}", stacklevel=3)
