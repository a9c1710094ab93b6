"""Teaches skrl's scalers without moving them."""

from typing import Any

from torch import Tensor, nn


def learn(scaler: Any, values: Tensor) -> Tensor:
    """Scales `values`, having taken them into account.

    skrl's scaler would bind new buffers, and a graph would go on reading the old ones.
    """
    homes: dict[str, Any] = dict(scaler._buffers) if isinstance(scaler, nn.Module) else {}
    try:
        scaled: Tensor = scaler(values, train=True)
    except BaseException:
        if homes:  # a capture that fails here has bound buffers that hold nothing
            scaler._buffers.update(homes)
        raise
    for name, home in homes.items():
        new = getattr(scaler, name)
        if new is not home and _alike(new, home):
            scaler._buffers[name] = home.copy_(new)
    return scaled


def _alike(new: Tensor | None, home: Tensor | None) -> bool:
    if new is None or home is None or home.is_inference() or new.requires_grad:
        return False
    return (new.shape, new.dtype, new.device) == (home.shape, home.dtype, home.device)
