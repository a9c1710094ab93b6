"""An agent's configuration, with one meaning for each name in every version of skrl."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from fastrnn.skrl._compat import api


@dataclasses.dataclass(frozen=True)
class Settings:
    discount_factor: float
    grad_norm_clip: float  # off unless positive
    mixed_precision: bool
    random_timesteps: int
    rewards_shaper: Callable[[Tensor, int, int], Tensor] | None


@dataclasses.dataclass(frozen=True)
class PpoSettings(Settings):
    rollouts: int
    learning_epochs: int
    mini_batches: int
    gae_lambda: float
    ratio_clip: float
    value_clip: float | None
    kl_threshold: float  # off if 0
    entropy_loss_scale: float
    value_loss_scale: float
    time_limit_bootstrap: bool


@dataclasses.dataclass(frozen=True)
class SacSettings(Settings):
    gradient_steps: int
    batch_size: int  # in sequences
    polyak: float
    learn_entropy: bool


Kind = TypeVar("Kind", bound=Settings)


def read(kind: type[Kind], cfg: Any) -> Kind:
    """Afresh each time, since users change an agent's `cfg` as it trains."""
    values = api.read_configuration(cfg)
    return kind(*(values[field.name] for field in dataclasses.fields(kind)))
