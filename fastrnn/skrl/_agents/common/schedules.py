"""Finds an agent's optimizers and schedulers, and adapts learning rates on the device."""

import functools
from typing import Any

import torch
from skrl.resources.schedulers.torch import KLAdaptiveLR
from torch import Tensor

from fastrnn._torch_private import LAST_RATES
from fastrnn.skrl._compat import private

_PREFIXES = ("", "policy_", "critic_", "entropy_")  # of skrl's attributes


def _named(kind: str, agent: Any) -> dict[str, Any]:
    """Finds the optimizers or schedulers, without triggering `ReadsRates`.

    Nothing is cached, because users replace them.
    """
    found = {prefix + kind: vars(agent).get(prefix + kind) for prefix in _PREFIXES}
    return {name: part for name, part in found.items() if part is not None}


optimizers = functools.partial(_named, "optimizer")
schedulers = functools.partial(_named, "scheduler")


def adapt_on_device(scheduler: Any, divergence: Tensor) -> None:
    """Takes `KLAdaptiveLR`'s step without a read. The rates stay tensors until `ReadsRates`."""
    groups = scheduler.optimizer.param_groups
    threshold, (band, factor) = scheduler.kl_threshold, private.kl_factors(scheduler)
    for group in groups:
        rate = divergence.new_empty((), dtype=torch.float64).fill_(group["lr"])
        lower = (rate / factor).clamp(min=scheduler.min_lr)
        higher = (rate * factor).clamp(max=scheduler.max_lr)
        rate = torch.where(divergence < threshold / band, higher, rate)
        group["lr"] = torch.where(divergence > threshold * band, lower, rate)
    setattr(scheduler, LAST_RATES, [group["lr"] for group in groups])


class ReadsRates:
    """Turns the rates that were adapted on the device into numbers, when its attribute is read.

    The update itself goes through `vars(agent)`, and reads nothing.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, agent: object, value: object) -> None:
        vars(agent)[self._name] = value

    def __get__(self, agent: object, owner: type) -> Any:
        if agent is None or self._name not in vars(agent):
            raise AttributeError(f"this {owner.__name__} has no {self._name}")
        if isinstance(scheduler := vars(agent).get("scheduler"), KLAdaptiveLR):
            for group in scheduler.optimizer.param_groups:
                group["lr"] = float(group["lr"])
            setattr(scheduler, LAST_RATES, list(map(float, scheduler.get_last_lr())))
        return vars(agent)[self._name]
