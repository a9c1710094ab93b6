"""Updates skrl's scalers in place, and keeps them alike on all ranks."""

from collections.abc import Iterable
from typing import Any

import torch
from skrl.resources.preprocessors.torch import RunningStandardScaler
from torch import Tensor, nn

from fastrnn._rl import ranks

_OUTLIER = 100  # typical distances from the mean; a scaler clips its results at 5 deviations


def learn(scaler: Any, values: Tensor) -> None:
    """Updates the scaler's statistics with `values`, in place.

    skrl's scaler would bind new buffers, and a graph would go on reading the old ones.
    """
    originals: dict[str, Any] = dict(scaler._buffers) if isinstance(scaler, nn.Module) else {}
    try:
        scaler(values, train=True)
    except BaseException:
        if originals:  # a capture that fails here has bound buffers that hold nothing
            scaler._buffers.update(originals)
        raise
    for name, original in originals.items():
        new = getattr(scaler, name)
        if new is not original and _alike(new, original):
            scaler._buffers[name] = original.copy_(new)


def without_outliers(scaler: Any, observations: Tensor) -> Tensor:
    """Puts the mean in each outlier's place, since a replay may show the same one many times."""
    if not isinstance(scaler, RunningStandardScaler):
        return observations
    mean = scaler.running_mean.float()
    distances = (observations - mean).abs_()
    return torch.where(distances > _limit(scaler, distances), mean, observations)


def clip_outliers(scaler: Any, rewards: Tensor) -> Tensor:
    """Clips rewards for a value scaler to learn from. Rare large ones still widen it in time."""
    if not isinstance(scaler, RunningStandardScaler):
        return rewards
    limit = _limit(scaler, rewards.nan_to_num(0).abs_())
    return rewards.clamp(-limit, limit)


def _limit(scaler: Any, distances: Tensor) -> Tensor:
    """A geometric mean follows a change of scale that most values show, and ignores a few."""
    logarithms = (distances + scaler.running_variance.sqrt().float()).log_()
    limit: Tensor = _OUTLIER * logarithms.flatten(0, -2).mean(0).exp_()
    return limit


def restart_ruined(scalers: Iterable[object]) -> None:
    """Starts a running scaler afresh in the columns where a checkpoint's is NaN or infinite."""
    for scaler in scalers:
        if isinstance(scaler, RunningStandardScaler):
            ruined = ~(scaler.running_mean + scaler.running_variance.float()).isfinite()
            scaler.running_mean.masked_fill_(ruined, 0)
            scaler.running_variance.masked_fill_(ruined, 1)
            scaler.current_count.masked_fill_(ruined.any(), 1)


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
