"""Restates rl_games' adaptive schedule on tensors, so that it needs no read from the device."""

import itertools
from typing import Any

import torch
from rl_games.common import schedulers
from torch import Tensor

from fastrnn._rl.updates import adapt_rate

Limits = tuple[float, float, float]  # the target of the KL divergence, the least and the most rate


def limits_of(scheduler: Any) -> Limits:
    return scheduler.kl_threshold, scheduler.min_lr, scheduler.max_lr


def adapt(rate: Tensor, divergence: Tensor, limits: Limits) -> None:
    """Takes the step of `AdaptiveScheduler`, in place."""
    (target, least, most), divergence = limits, divergence.double()
    adapt_rate(rate, divergence > 2 * target, divergence < target / 2, least, most)


def ignores_divergence(scheduler: Any) -> bool:
    kinds = schedulers.IdentityScheduler, schedulers.LinearScheduler
    return type(scheduler) in kinds and "update" not in vars(scheduler)


def is_restated(scheduler: Any) -> bool:
    """Tells whether `adapt` agrees with `scheduler`, by trying both sides of each limit."""
    if type(scheduler) is not schedulers.AdaptiveScheduler or "update" in vars(scheduler):
        return False
    target, least, most = limits = limits_of(scheduler)
    divergences = [target * factor for factor in (0, 0.499, 0.501, 1.999, 2.001)]
    cases = list(itertools.product([least, (least * most) ** 0.5, most], divergences))
    rates, given = torch.tensor(cases, dtype=torch.float64, device="cpu").T
    adapt(rates, given, limits)
    expected = [scheduler.update(rate, 0.5, 1, 0, divergence) for rate, divergence in cases]
    return [(rate, 0.5) for rate in rates.numpy()] == expected
