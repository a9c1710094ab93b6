"""Returns that stop where an episode does, and at a step that was not finite."""

import torch
from torch import Tensor


def successor_values(
    own: Tensor, following: Tensor, terminated: Tensor, truncated: Tensor, bootstrap: bool
) -> Tensor:
    """What each step's return goes on with, from its own value and the next stored step's."""
    following = torch.where(terminated | truncated, 0, following)
    # The observation after a time limit is lost to the reset: the step's own value stands in.
    return torch.where(truncated & ~terminated, own, following) if bootstrap else following


def usable_steps(finite: Tensor, following_finite: Tensor, done: Tensor) -> Tensor:
    """Those that were finite, as was the step whose value their return goes on with."""
    return finite & (following_finite | done)


def loss_weights(usable: Tensor) -> Tensor:
    """Their mean is 1, so the mean of a weighted loss is that over the usable steps."""
    weights = usable.float()
    return weights / weights.mean().clamp(min=1e-12)


def estimate_advantages(
    rewards: Tensor,
    values: Tensor,
    later_values: Tensor,
    usable: Tensor,
    done: Tensor,
    discount: float,
    gae_lambda: float,
) -> Tensor:
    """All are `[steps, environments, 1]`. `later_values` come from `successor_values`."""
    advantages = torch.where(usable, rewards + discount * later_values - values, 0)
    decay = (usable & ~done) * (discount * gae_lambda)
    # Each round doubles the steps that an advantage has summed, so there are log2(steps) rounds.
    span, decay = 1, decay[:-1]
    while len(decay):
        advantages[:-span] = advantages[:-span].addcmul(decay, advantages[span:])
        span, decay = 2 * span, decay[:-span] * decay[span:]
    return advantages
