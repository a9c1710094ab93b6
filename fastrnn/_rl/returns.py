"""Returns that stop where an episode does."""

import torch
from torch import Tensor

from fastrnn.skrl._agents.settings import PpoSettings


def successor_values(
    own: Tensor, following: Tensor, terminated: Tensor, truncated: Tensor, bootstrap: bool
) -> Tensor:
    """What each step's return goes on with, from its own value and the next stored step's."""
    following = torch.where(terminated | truncated, 0, following)
    # The observation after a time limit is lost to the reset: the step's own value stands in.
    return torch.where(truncated & ~terminated, own, following) if bootstrap else following


def estimate_advantages(
    rewards: Tensor,
    values: Tensor,
    last_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    settings: PpoSettings,
) -> Tensor:
    """All are `[steps, environments, 1]`, but `last_values`, which follow the last step."""
    later = torch.cat([values[1:], last_values[None]])
    later = successor_values(values, later, terminated, truncated, settings.time_limit_bootstrap)
    advantages = rewards + settings.discount_factor * later - values
    decay = ~(terminated | truncated) * (settings.discount_factor * settings.gae_lambda)
    # Each round doubles the steps that an advantage has summed, so there are log2(steps) rounds.
    span, decay = 1, decay[:-1]
    while len(decay):
        advantages[:-span] = advantages[:-span].addcmul(decay, advantages[span:])
        span, decay = 2 * span, decay[:-span] * decay[span:]
    return advantages
