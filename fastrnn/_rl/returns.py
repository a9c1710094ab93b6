"""Returns that stop where an episode does, and at a step that was not finite."""

import torch
from torch import Tensor

# From this size on, a reward counts as infinite: a few would outweigh all the others for good.
LARGEST_REWARD = 1e10


def successor_values(
    at_limit: Tensor, following: Tensor, terminated: Tensor, truncated: Tensor, bootstrap: bool
) -> Tensor:
    """Picks what each return goes on with: the next stored step's value, or `at_limit`.

    The latter is the final observation's value, or the step's own where a reset has lost that.
    """
    following = torch.where(terminated | truncated, 0, following)
    return torch.where(truncated & ~terminated, at_limit, following) if bootstrap else following


def usable_steps(finite: Tensor, following_finite: Tensor, done: Tensor) -> Tensor:
    """Flags the steps that were finite, as was the step whose value their return goes on with."""
    return finite & (following_finite | done)


def loss_weights(usable: Tensor) -> Tensor:
    """Makes weights under which a loss's mean is its mean over the usable steps."""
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
