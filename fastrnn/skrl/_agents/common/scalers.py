"""Updates skrl's scalers in place, and keeps them alike on all ranks."""

from collections.abc import Iterable
from typing import Any

from skrl.resources.preprocessors.torch import RunningStandardScaler
from torch import Tensor, nn

from fastrnn._rl import ranks


def learn(scaler: Any, values: Tensor) -> Tensor:
    """Scales `values`, having taken them into account.

    skrl's scaler would bind new buffers, and a graph would go on reading the old ones.
    """
    originals: dict[str, Any] = dict(scaler._buffers) if isinstance(scaler, nn.Module) else {}
    try:
        scaled: Tensor = scaler(values, train=True)
    except BaseException:
        if originals:  # a capture that fails here has bound buffers that hold nothing
            scaler._buffers.update(originals)
        raise
    for name, original in originals.items():
        new = getattr(scaler, name)
        if new is not original and _alike(new, original):
            scaler._buffers[name] = original.copy_(new)
    return scaled


def pool(scalers: Iterable[object], world_size: int) -> None:
    """Gives each running scaler the mean and variance of all processes' data together."""
    if world_size > 1:
        running = [scaler for scaler in scalers if isinstance(scaler, RunningStandardScaler)]
        squares = [s.running_variance + s.running_mean.square() for s in running]
        ranks.average([scaler.running_mean for scaler in running] + squares, world_size)
        for scaler, square in zip(running, squares, strict=True):
            scaler.running_variance.copy_((square - scaler.running_mean.square()).clamp(min=0))


def _alike(new: Tensor | None, original: Tensor | None) -> bool:
    if new is None or original is None or original.is_inference() or new.requires_grad:
        return False
    return (new.shape, new.dtype, new.device) == (original.shape, original.dtype, original.device)
