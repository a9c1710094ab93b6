"""An agent's configuration, with one meaning for each name in every version of skrl."""

import dataclasses
from typing import Any, TypeVar

from fastrnn.skrl._compat import api


@dataclasses.dataclass(frozen=True)
class Settings:
    discount_factor: float
    grad_norm_clip: float  # off unless positive
    mixed_precision: bool


Kind = TypeVar("Kind", bound=Settings)


def read(kind: type[Kind], cfg: Any, **others: Any) -> Kind:
    """Reads the settings for one update, since users change an agent's `cfg` as it trains."""
    values = api.read_configuration(cfg) | others
    return kind(*(values[name] for name in kind.__dataclass_fields__))
