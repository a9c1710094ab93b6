"""PPO's loss as rsl_rl 5 and 6 compute it, with no read from the device."""

import contextlib
import functools
from typing import Any, NamedTuple

import rsl_rl.modules
import torch
from torch import Tensor

from fastrnn._rl.adapters import replaced


class Settings(NamedTuple):
    """The attributes of rsl_rl's PPO that the loss reads. Older versions lack the last one."""

    clip_param: float
    value_loss_coef: float
    entropy_coef: float
    max_grad_norm: float
    desired_kl: float | None
    schedule: str
    use_clipped_value_loss: bool
    normalize_advantage_per_mini_batch: bool
    use_mixed_precision: bool

    @classmethod
    def of(cls, ppo: Any) -> "Settings":
        return cls._make(getattr(ppo, name, False) for name in cls._fields)

    @property
    def adapts_rate(self) -> bool:
        return self.desired_kl is not None and self.schedule == "adaptive"


class Minibatch(NamedTuple):
    """Whole rows of the rollout. All but the states are `[T, B, ...]`."""

    observations: Any
    actions: Tensor
    actions_log_prob: Tensor
    values: Tensor
    returns: Tensor
    advantages: Tensor
    dones: Tensor
    distribution_params: tuple[Tensor, ...]
    states: tuple[Any, ...]  # the actor's and the critic's, before the first step


def ppo_loss(
    log_prob: Tensor, values: Tensor, entropy: Tensor, old: Minibatch, settings: Settings
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Returns the total loss, and its three terms: value loss, clipped surrogate and entropy."""
    clip, advantages = settings.clip_param, old.advantages.squeeze(-1)
    if settings.normalize_advantage_per_mini_batch:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    ratio = (log_prob - old.actions_log_prob.squeeze(-1)).exp()
    surrogate = -torch.min(advantages * ratio, advantages * ratio.clamp(1 - clip, 1 + clip)).mean()
    errors = (values - old.returns).pow(2)
    if settings.use_clipped_value_loss:
        clipped = old.values + (values - old.values).clamp(-clip, clip)
        errors = torch.max(errors, (clipped - old.returns).pow(2))
    value, entropy = errors.mean(), entropy.mean()
    loss = surrogate + settings.value_loss_coef * value - settings.entropy_coef * entropy
    return loss, (value, surrogate, entropy)


def sampling_on_device(actor: Any) -> contextlib.AbstractContextManager[None]:
    """Makes rsl_rl's Gaussian draw the same numbers without reading from the device.

    `torch.normal` reads `std` back to check its sign.
    """
    gaussian = getattr(actor, "distribution", None)
    sample = getattr(getattr(gaussian, "sample", None), "__func__", None)
    if sample is not rsl_rl.modules.GaussianDistribution.sample:
        return contextlib.nullcontext()
    return replaced(gaussian, sample=functools.partial(_sample, gaussian))


@torch.no_grad()
def _sample(gaussian: Any) -> Any:
    return gaussian.mean.new_empty(gaussian.mean.shape).normal_() * gaussian.std + gaussian.mean
