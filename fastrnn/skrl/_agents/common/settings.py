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


Kind = TypeVar("Kind", bound=Settings)


def read(kind: type[Kind], cfg: Any, **others: Any) -> Kind:
    """Afresh each time, since users change an agent's `cfg` as it trains."""
    values = api.read_configuration(cfg) | others
    return kind(*(values[name] for name in kind.__dataclass_fields__))
