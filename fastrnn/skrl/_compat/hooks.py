"""What an agent implements, whichever version of skrl calls it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

Inputs = dict[str, Any]
# What an environment shows, under the names that models and the memory know it by.
Seen = dict[str, Tensor]
Result = tuple[Tensor, dict[str, Any]]  # with `log_prob` among the outputs of a policy


class Outcome(NamedTuple):
    """What came of a step."""

    following: Seen
    actions: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    timestep: int
    timesteps: int


class Hooks:
    _start: Callable[[], None]
    _restart: Callable[[], None]
    _before_step: Callable[[int], None]
    _act: Callable[[Seen, int, int], Result]
    _record: Callable[[Outcome], None]
    _learn: Callable[[], None]
