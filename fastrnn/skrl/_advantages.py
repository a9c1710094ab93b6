"""Generalised advantage estimation that stops where an episode does."""

import torch
from torch import Tensor

from fastrnn.skrl._compat import PpoSettings


def estimate_advantages(
    rewards: Tensor,
    values: Tensor,
    last_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    settings: PpoSettings,
) -> Tensor:
    """All are `[steps, environments, 1]`, but `last_values`, which follow the last step."""
    done = terminated | truncated
    successors = torch.where(done, 0, torch.cat([values[1:], last_values[None]]))
    if settings.time_limit_bootstrap:
        # The observation after a time limit is lost to the reset: the step's own value stands in.
        successors = torch.where(truncated & ~terminated, values, successors)
    advantages = rewards + settings.discount_factor * successors - values
    decay = ~done * (settings.discount_factor * settings.gae_lambda)
    for step in reversed(range(len(advantages) - 1)):
        advantages[step].addcmul_(decay[step], advantages[step + 1])
    return advantages
