"""The types in which an `Adapter` hands skrl's calls to an agent, whatever skrl's version."""

from typing import Any, NamedTuple

from torch import Tensor

Inputs = dict[str, Any]
# What an environment shows, under the names that models and the memory know it by.
Observed = dict[str, Tensor]
Result = tuple[Tensor, dict[str, Any]]  # with `log_prob` among the outputs of a policy


class Transition(NamedTuple):
    """A step's actions, and what the environment returned for them."""

    following: Observed
    actions: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    infos: Any
    timestep: int
    timesteps: int
