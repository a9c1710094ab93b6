"""Optimizer steps that read nothing back from the device.

Frameworks make plain Adam optimizers, and their schedulers, checkpoints and users expect to find
such, with a number for each learning rate. A graph needs the fused kernel and the rate in a
tensor. So an optimizer has those settings during its step, in `_fusing`, and at no other time.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastrnn import _torch_private
from fastrnn._kernels import gpu
from fastrnn._rl import ranks
from fastrnn._rl.flags import Flags


class _Fused(NamedTuple):
    state: object  # the optimizer's, which loading a checkpoint replaces
    rates: list[Tensor]  # one for each group
    sent: list[float | None]  # what each of those holds, if the host knows


class OptimizerSteps:
    def __init__(self, device: torch.device, world_size: int = 1) -> None:
        self.skipped = Flags((), device)  # whether a step's gradients have ever not been finite
        self._device, self._world_size = device, world_size
        self._fused: dict[Optimizer, _Fused] = {}

    def is_fused(self, optimizer: Optimizer) -> bool:
        return optimizer in self._fused

    def adopt(self, optimizers: Iterable[Optimizer]) -> None:
        """Before each update, since users replace optimizers and load their states."""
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
            found += [("an optimizer's setting", group | free) for group in optimizer.param_groups]
        return found

    def backward(self, loss: Tensor, optimizers: list[Optimizer], *shared: Tensor) -> None:
        """Visits only what their weights need. Averages over ranks, with `shared` in place."""
        for optimizer in optimizers:
            optimizer.zero_grad()
        if weights := weights_of(*optimizers):
            loss.backward(inputs=weights)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        ranks.average([*gradients, *shared], self._world_size)

    def step(self, optimizer: Optimizer, scaler: Any, limit: float = 0) -> None:
        """`scaler` is for mixed precision, and a positive `limit` clips the gradients' norm."""
        weights, norm = [p for p in weights_of(optimizer) if p.grad is not None], None
        if not weights:
            return
        if limit > 0:
            scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(weights, limit)
        overflow = None
        if not scaler.is_enabled():  # one that is enabled does the same, and expects overflows
            if norm is None:
                gradients = [
                    p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in weights
                ]
                norm = torch.stack(_torch_private.foreach_norm(gradients)).sum()
            overflow = ~norm.isfinite()
            self.skipped.set(overflow.to(self._device))
        if optimizer not in self._fused:
            if not overflow:  # a read, since only the fused kernel can skip its own step
                scaler.step(optimizer)
            return
        with self._fusing(optimizer):
            if overflow is not None:
                optimizer.found_inf = overflow.float()  # type: ignore[attr-defined]
            scaler.step(optimizer)

    @contextlib.contextmanager
    def _fusing(self, optimizer: Any) -> Iterator[None]:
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
            # The scaler sets these two for a step, and would multiply into one that an error left.
            vars(optimizer).pop("grad_scale", None)
            vars(optimizer).pop("found_inf", None)
            for group, settings in zip(groups, theirs, strict=True):
                group.update(settings)


def weights_of(*optimizers: Optimizer) -> list[Tensor]:
    """Those that are not frozen."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [p for group in groups for p in group["params"] if p.requires_grad]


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
def updating(scaler: Any) -> Iterator[None]:
    """Around a step in mixed precision. One that is cut short leaves the scaler ready again."""
    try:
        yield
    except BaseException:
        getattr(scaler, "_per_optimizer_states", {}).clear()
        raise
    scaler.update()


def _fuse(optimizer: Optimizer) -> _Fused | None:
    """Lays the state out as the fused kernel wants it. None for an optimizer that has no such."""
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
