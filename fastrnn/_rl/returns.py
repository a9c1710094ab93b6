"""Computes returns and advantages. They stop at an episode's end, and at a non-finite step."""

import torch
from torch import Tensor

# From this size on, a reward counts as infinite: a few would outweigh all the others for good.
LARGEST_REWARD = 1e10


def successor_values(
    at_limit: Tensor, following: Tensor, terminated: Tensor, truncated: Tensor, bootstrap: bool
) -> Tensor:
    """Returns the value that each step bootstraps from.

    That is `following` within an episode, and 0 at its end. With `bootstrap`, a truncated step
    takes `at_limit`: the value of the final observation, or the step's own value if that was lost.
    """
    following = torch.where(terminated | truncated, 0, following)
    return torch.where(truncated & ~terminated, at_limit, following) if bootstrap else following


def usable_steps(finite: Tensor, following_finite: Tensor, done: Tensor) -> Tensor:
    """Marks the finite steps that either end an episode or have a finite successor."""
    return finite & (following_finite | done)


def loss_weights(usable: Tensor) -> Tensor:
    """Returns weights that turn a mean over all steps into a mean over the usable ones."""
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
    """Computes GAE on `[steps, num_envs, 1]`. `later_values` come from `successor_values`."""
    advantages = torch.where(usable, rewards + discount * later_values - values, 0)
    decay = (usable & ~done) * (discount * gae_lambda)
    # Each round doubles the steps that an advantage has summed, so there are log2(steps) rounds.
    span, decay = 1, decay[:-1]
    while len(decay):
        advantages[:-span] = advantages[:-span].addcmul(decay, advantages[span:])
        span, decay = 2 * span, decay[:-span] * decay[span:]
    return advantages
