"""Learning rates: adapted on the device, and carried through checkpoints."""

import copy
import warnings
from typing import Any

import torch
from skrl.resources.schedulers.torch import KLAdaptiveLR
from torch import Tensor

_PREFIXES = ("", "policy_", "critic_", "entropy_")  # of skrl's attributes
_DECAYED = 1e-4  # of the agent's own rate; below it, a loaded one would learn nothing


class Schedules:
    """An agent's optimizers and schedulers, which users may replace at any time."""

    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self._fresh: dict[Any, dict[str, Any]] = {}
        self._before_loading: dict[Any, list[dict[str, Any]]] = {}
        self._schedulers()

    def optimizers(self) -> dict[str, Any]:
        return self._named("optimizer")

    def progress(self) -> dict[str, Any]:
        """What stepping has changed. The rest is settings, which a resumed run may give anew."""
        saved = {}
        for name, scheduler in self._schedulers().items():
            fresh, kept = self._fresh[scheduler], ("last_epoch", "_last_lr")
            state = {
                k: v for k, v in scheduler.state_dict().items() if k in kept or v != fresh.get(k)
            }
            saved[name] = {"kind": type(scheduler).__name__, "state": state}
        return saved

    def load_progress(self, saved: dict[str, Any]) -> None:
        for name, scheduler in self._schedulers().items():
            if name in saved and saved[name]["kind"] == type(scheduler).__name__:
                scheduler.load_state_dict(
                    copy.deepcopy(self._fresh[scheduler] | saved[name]["state"])
                )

    def before_loading(self) -> None:
        for optimizer in self.optimizers().values():
            groups = [group | {"lr": _initial_rate(group)} for group in optimizer.param_groups]
            self._before_loading.setdefault(optimizer, groups)

    def check_loaded_rates(self) -> None:
        """Before each update, and not on loading: an agent that only plays needs no rate."""
        schedulers = {scheduler.optimizer: scheduler for scheduler in self._schedulers().values()}
        loaded, self._before_loading = self._before_loading, {}
        for name, optimizer in self.optimizers().items() if loaded else ():
            if (own := loaded.get(optimizer)) is None:
                continue
            if _has_decayed(optimizer, own):
                self._restart(optimizer, own, schedulers.get(optimizer))
            rate, wanted = optimizer.param_groups[0]["lr"], own[0]["lr"]
            if _has_decayed(optimizer, own):
                warnings.warn(
                    f"the checkpoint resumes the schedule of {name} where its learning rate is "
                    f"{rate:g}, so nothing may be learnt: give a longer schedule, or none",
                    stacklevel=2,
                )
            elif _initial_rate(optimizer.param_groups[0]) != wanted:
                warnings.warn(
                    f"{name} goes on with the checkpoint's learning rate, {rate:g}, and not this "
                    f"agent's, {wanted:g}: to change it, set it in its param_groups after loading",
                    stacklevel=2,
                )

    def _restart(self, optimizer: Any, own: list[dict[str, Any]], scheduler: Any) -> None:
        """Gives the rate that the agent's own settings have this far into the run."""
        for group, settings in zip(optimizer.param_groups, own, strict=True):
            group.pop("initial_lr", None)
            group.update(settings)
        if scheduler:
            steps, fresh = scheduler.last_epoch, self._fresh[scheduler]
            scheduler.load_state_dict(copy.deepcopy(fresh))
            for group, rate in zip(optimizer.param_groups, fresh.get("_last_lr", ()), strict=False):
                group["lr"] = rate
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that the optimizer has not stepped yet
                for _ in range(steps - scheduler.last_epoch):
                    scheduler.step()

    def _schedulers(self) -> dict[str, Any]:
        found = self._named("scheduler")
        for scheduler in found.values():
            if scheduler not in self._fresh:
                self._fresh[scheduler] = copy.deepcopy(scheduler.state_dict())
        return found

    def _named(self, kind: str) -> dict[str, Any]:
        attributes = vars(self._agent)  # past `ReadsRates`
        found = {prefix + kind: attributes.get(prefix + kind) for prefix in _PREFIXES}
        return {name: part for name, part in found.items() if part is not None}


def _initial_rate(group: dict[str, Any]) -> float:
    return float(group.get("initial_lr", group["lr"]))


def _has_decayed(optimizer: Any, own: list[dict[str, Any]]) -> bool:
    pairs = zip(optimizer.param_groups, own, strict=True)
    return any(group["lr"] < _DECAYED * settings["lr"] for group, settings in pairs)


def adapt_on_device(scheduler: Any, divergence: Tensor) -> None:
    """`KLAdaptiveLR.step`. The rates are tensors afterwards, until `read_rates`."""
    groups = scheduler.optimizer.param_groups
    threshold, band, factor = scheduler.kl_threshold, scheduler._kl_factor, scheduler._lr_factor
    for group in groups:
        rate = divergence.new_empty((), dtype=torch.float64).fill_(group["lr"])
        lower = (rate / factor).clamp(min=scheduler.min_lr)
        higher = (rate * factor).clamp(max=scheduler.max_lr)
        rate = torch.where(divergence < threshold / band, higher, rate)
        group["lr"] = torch.where(divergence > threshold * band, lower, rate)
    scheduler._last_lr = [group["lr"] for group in groups]


def read_rates(scheduler: Any) -> None:
    """Makes the rates that were adapted on the device numbers again, as checkpoints have them."""
    if isinstance(scheduler, KLAdaptiveLR):
        for group in scheduler.optimizer.param_groups:
            group["lr"] = float(group["lr"])
        scheduler._last_lr = [float(rate) for rate in scheduler._last_lr]


class ReadsRates:
    """An agent's attribute. Whoever looks at it finds numbers for learning rates, as with skrl.

    The update itself goes through `vars(agent)`, and reads nothing.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, agent: object, value: object) -> None:
        vars(agent)[self._name] = value

    def __get__(self, agent: object, owner: type) -> Any:
        if agent is None or self._name not in vars(agent):
            raise AttributeError(f"this {owner.__name__} has no {self._name}")
        read_rates(vars(agent).get("scheduler"))
        return vars(agent)[self._name]
