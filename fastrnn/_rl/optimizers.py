"""Gradient steps that read nothing back from the device.

skrl makes plain Adam optimisers. Ours are the same objects, and look the same to schedulers and in
checkpoints; only while one steps is it fused, with its learning rate in a tensor.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from skrl.resources.schedulers.torch import KLAdaptiveLR
from torch import Tensor
from torch.optim import Optimizer

from fastrnn._backends import gpu
from fastrnn._rl import ranks


class _Fused(NamedTuple):
    state: object  # the optimiser's, which loading a checkpoint replaces
    rates: list[Tensor]  # one for each group
    sent: list[float | None]  # what each of those holds, if the host knows


class OptimizerSteps:
    def __init__(self) -> None:
        self._fused: dict[Optimizer, _Fused] = {}

    def adopt(self, optimizers: Iterable[Optimizer]) -> None:
        """Before each update, since users replace optimisers and load their states."""
        before, self._fused = self._fused, {}
        for optimizer in optimizers:
            groups, fused = optimizer.param_groups, before.get(optimizer)
            if not fused or fused.state is not optimizer.state or len(fused.rates) != len(groups):
                fused = _fuse(optimizer)
            if fused:
                self._fused[optimizer] = fused

    def send_rates(self) -> None:
        """Outside the graph, before each step: brings it the learning rates of the moment."""
        for optimizer, (_, rates, sent) in self._fused.items():
            for i, group in enumerate(optimizer.param_groups):
                rate = group["lr"]
                number = rate if isinstance(rate, float) else None
                if number is None or number != sent[i]:
                    rates[i].fill_(rate)
                    sent[i] = number

    def tensors(self, optimizers: Iterable[Optimizer]) -> list[Any]:
        """Those whose addresses a graph holds fixed."""
        states = [state for optimizer in optimizers for state in optimizer.state.values()]
        rates = [rate for fused in self._fused.values() for rate in fused.rates]
        return [value for state in states for value in state.values()] + rates

    def settings(self, optimizers: Iterable[Optimizer]) -> list[tuple[str, Any]]:
        """Those that a graph holds fixed."""
        found: list[tuple[str, Any]] = []
        for optimizer in optimizers:
            free = {"params": None, "lr": None} if optimizer in self._fused else {"params": None}
            found += [("an optimiser's setting", group | free) for group in optimizer.param_groups]
        return found

    def take(self, optimizer: Optimizer, scaler: Any, limit: float = 0) -> None:
        """`scaler` is for mixed precision, and a positive `limit` clips the gradients' norm."""
        if weights := [p for p in weights_of(optimizer) if p.grad is not None]:
            if limit > 0:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(weights, limit)
            with self._fusing(optimizer):
                scaler.step(optimizer)

    def adapt(self, scheduler: Any, divergence: Tensor) -> None:
        """Steps a `KLAdaptiveLR`. Its rates are tensors afterwards, until `read_rates`."""
        optimizer = scheduler.optimizer
        if type(scheduler).step is not KLAdaptiveLR.step or optimizer not in self._fused:
            scheduler.step(divergence.item())
            return
        threshold, band, factor = scheduler.kl_threshold, scheduler._kl_factor, scheduler._lr_factor
        for group in optimizer.param_groups:
            rate = divergence.new_empty((), dtype=torch.float64).fill_(group["lr"])
            lower = (rate / factor).clamp(min=scheduler.min_lr)
            higher = (rate * factor).clamp(max=scheduler.max_lr)
            rate = torch.where(divergence < threshold / band, higher, rate)
            group["lr"] = torch.where(divergence > threshold * band, lower, rate)
        scheduler._last_lr = [group["lr"] for group in optimizer.param_groups]

    @contextlib.contextmanager
    def _fusing(self, optimizer: Any) -> Iterator[None]:
        if optimizer not in self._fused:
            yield
            return
        groups, rates = optimizer.param_groups, self._fused[optimizer].rates
        ours = {"fused": True, "foreach": None, "capturable": gpu.is_capturing(rates[0].device)}
        theirs = [{key: group[key] for key in ("lr", *ours)} for group in groups]
        # With this, the kernel skips a step that has overflowed, and the host need not know.
        scaling = getattr(optimizer, "_step_supports_amp_scaling", False)
        try:
            optimizer._step_supports_amp_scaling = True
            for group, rate in zip(groups, rates, strict=True):
                group.update(ours, lr=rate)
            yield
        finally:
            optimizer._step_supports_amp_scaling = scaling
            for group, settings in zip(groups, theirs, strict=True):
                group.update(settings)


def weights_of(*optimizers: Optimizer) -> list[Tensor]:
    """Those that are not frozen."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [p for group in groups for p in group["params"] if p.requires_grad]


def differentiate(loss: Tensor, optimizers: list[Optimizer], *shared: Tensor) -> None:
    """Visits nothing that only other weights need. Averages over ranks, with `shared` in place."""
    for optimizer in optimizers:
        optimizer.zero_grad()
    if weights := weights_of(*optimizers):
        loss.backward(inputs=weights)
    ranks.average([*(p.grad for p in weights if p.grad is not None), *shared])


@contextlib.contextmanager
def frozen(weights: list[Tensor]) -> Iterator[None]:
    """What only these weights lead to keeps nothing for backward."""
    try:
        for weight in weights:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)


@contextlib.contextmanager
def updating(scaler: Any, optimizers: list[Optimizer]) -> Iterator[None]:
    """Around a step in mixed precision. One that is cut short leaves the scaler ready again."""
    try:
        yield
    except BaseException:
        getattr(scaler, "_per_optimizer_states", {}).clear()
        for optimizer in optimizers:  # the scaler lends it these, and multiplies into a stale one
            vars(optimizer).pop("grad_scale", None)
            vars(optimizer).pop("found_inf", None)
        raise
    scaler.update()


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


def read_rates(scheduler: Any) -> None:
    """Makes the rates that `adapt` left on the device numbers again, as checkpoints have them."""
    if isinstance(scheduler, KLAdaptiveLR):
        for group in scheduler.optimizer.param_groups:
            group["lr"] = float(group["lr"])
        scheduler._last_lr = [float(rate) for rate in scheduler._last_lr]


def _fuse(optimizer: Optimizer) -> _Fused | None:
    """Lays the state out as the fused kernel wants it. None for an optimiser that has no such."""
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    devices = {weight.device for weight in weights}
    if (
        type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW)
        or [device.type for device in devices] not in (["cpu"], ["cuda"])
        or not all(weight.is_floating_point() for weight in weights)
    ):
        return None
    (device,) = devices
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if name == "step":
                state[name] = torch.as_tensor(value, dtype=torch.float32, device=device)
            elif value.stride() != weight.stride():
                state[name] = torch.empty_like(weight).copy_(value)
    rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in optimizer.param_groups]
    return _Fused(optimizer.state, rates, [None] * len(rates))
