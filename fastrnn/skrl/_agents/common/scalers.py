"""Updates skrl's scalers in place, guards them from outliers, and pools them over all ranks."""

from collections.abc import Iterable
from typing import Any

import torch
from skrl.resources.preprocessors.torch import RunningStandardScaler
from torch import Tensor, nn

from fastrnn._rl import ranks
from fastrnn._torch_private import buffers_of
from fastrnn.skrl._compat import private
from fastrnn.skrl._models import parts

_OUTLIER = 100  # typical distances from the mean; a scaler clips its results at 5 deviations
_BLOCK = 2048  # rows that fit in a CPU's cache, and that are enough to tell what is typical


class PartialScaler(RunningStandardScaler):
    """Scales an observation's columns, except those of its unscaled parts, such as a mask."""

    def __init__(self, size: Any, **arguments: Any) -> None:
        """`size` is the observation space, as skrl's Runner gives it to any scaler."""
        self._parts = [(where, not parts.is_unscaled(part)) for part, where in parts.columns(size)]
        self._widths = [where.stop - where.start for where, scaled in self._parts if scaled]
        super().__init__(sum(self._widths), **arguments)

    def scaled_columns(self, x: Tensor) -> Tensor:
        return torch.cat([x[..., where] for where, scaled in self._parts if scaled], -1)

    def forward(self, x: Tensor, **arguments: Any) -> Tensor:
        done = iter(super().forward(self.scaled_columns(x), **arguments).split(self._widths, -1))
        return torch.cat(
            [next(done) if scaled else x[..., where] for where, scaled in self._parts], -1
        )


def kind_for(space: Any, named: Any) -> Any:
    """Returns the class of scaler for these observations, in place of a configuration's."""
    unscaled = [parts.is_unscaled(part) for part, _ in parts.columns(space)]
    if named is None or not any(unscaled):
        return named
    if named is not RunningStandardScaler:
        raise ValueError(
            "agent.observation_preprocessor: expected RunningStandardScaler or null for "
            f"observations with an action mask or an image, found {named}"
        )
    return None if all(unscaled) else PartialScaler


def is_plain(scaler: object) -> bool:
    """Tells whether the scaler's result depends on nothing but its input and its statistics."""
    return type(scaler) in (RunningStandardScaler, PartialScaler)


def learn(scaler: Any, values: Tensor) -> None:
    """Updates the scaler's statistics with `values`, in place.

    skrl's scaler would bind new buffers, and a graph would go on reading the old ones.
    """
    buffers = buffers_of(scaler) if isinstance(scaler, nn.Module) else {}
    originals = dict(buffers)
    try:
        if is_plain(scaler) and values.dim() == 2:
            private.moments_adder(scaler)(*_moments(values), len(values))  # and scales nothing
        else:
            scaler(values, train=True)
    except BaseException:
        buffers.update(originals)  # a capture that fails here has bound buffers that hold nothing
        raise
    for name, original in originals.items():
        if buffers[name] is not original and _alike(buffers[name], original):
            buffers[name] = original.copy_(buffers[name])


def _moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each column's mean and variance. On a CPU, `var` takes five times as long as this."""
    mean = rows.mean(0)
    if rows.device.type != "cpu" or len(rows) <= _BLOCK:
        return mean, rows.var(0)
    blocks = (block - mean.double() for block in rows.split(_BLOCK))
    sums, squares = sum(torch.stack([x.sum(0), x.square_().sum(0)]) for x in blocks)  # type: ignore[misc]
    return mean, ((squares - sums.square() / len(rows)) / (len(rows) - 1)).to(rows.dtype)


def learn_observations(scaler: Any, observations: Tensor) -> None:
    """Updates a scaler, with the mean in place of each outlier, which a replay would repeat."""
    if isinstance(scaler, PartialScaler):
        observations = scaler.scaled_columns(observations)
    if isinstance(scaler, RunningStandardScaler):
        mean = scaler.running_mean.float()
        distances = (observations - mean).abs_()
        observations = torch.where(distances > _limit(scaler, distances), mean, observations)
    learn(scaler, observations)


def clip_outliers(scaler: Any, rewards: Tensor) -> Tensor:
    """Clips rewards for a value scaler to learn from. Rare large ones still widen it in time."""
    if not isinstance(scaler, RunningStandardScaler):
        return rewards
    limit = _limit(scaler, rewards.nan_to_num(0).abs_())
    return rewards.clamp(-limit, limit)


def _limit(scaler: Any, distances: Tensor) -> Tensor:
    """Returns the distance at which outliers begin, from the distances' geometric mean."""
    rows = distances.flatten(0, -2)
    some = rows[:: len(rows) // _BLOCK | 1]  # odd, so as to visit all environments
    limit: Tensor = _OUTLIER * (some + scaler.running_variance.sqrt().float()).log_().mean(0).exp_()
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
