"""Steps a plain Adam with torch's fused kernel, and finds and freezes optimizers' weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from fastrnn import _torch_private
from fastrnn._kernels import gpu


class FusedAdam:
    """Steps an Adam or AdamW through a twin that shares its weights, state and hooks.

    A graph needs the fused kernel, and a learning rate in a tensor. Schedulers, checkpoints and
    users expect the rate to be a number, so only the twin gets those settings.
    """

    @staticmethod
    def serves(optimizer: Optimizer) -> bool:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        own_step = vars(optimizer).get("step")  # a scheduler's wrapper only records the call
        return (
            type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
            and (not own_step or getattr(own_step, "__globals__", None) is vars(lr_scheduler))
            and [device.type for device in {w.device for w in weights}] in (["cpu"], ["cuda"])
            and all(weight.is_floating_point() for weight in weights)
        )

    def __init__(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        self._optimizer, self._state, device = (
            optimizer,
            optimizer.state,
            groups[0]["params"][0].device,
        )
        self._twin: Any = object.__new__(type(optimizer))
        self.rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in groups]
        self._sent: list[float | None] = [None] * len(groups)  # each tensor's value, if known
        for weight, state in optimizer.state.items():  # as the fused kernel wants it laid out
            for name, value in state.items():
                if name == "step":
                    state[name] = torch.as_tensor(value, dtype=torch.float32, device=device)
                elif value.stride() != weight.stride():
                    state[name] = torch.empty_like(weight).copy_(value)

    def is_current(self) -> bool:
        """Tells whether the twin is still valid. A checkpoint or a new group makes it invalid."""
        optimizer = self._optimizer
        return self._state is optimizer.state and len(self.rates) == len(optimizer.param_groups)

    def send_rates(self) -> None:
        """Copies the optimizer's learning rates to the device, outside the graph."""
        for i, group in enumerate(self._optimizer.param_groups):
            number = group["lr"] if isinstance(group["lr"], float) else None
            if number is None or number != self._sent[i]:
                self.rates[i].fill_(group["lr"])
                self._sent[i] = number

    def twin(self) -> Any:
        """Returns the optimizer to step. It is always one object, as a `GradScaler` needs."""
        own = {"fused": True, "foreach": None, "capturable": gpu.is_capturing(self.rates[0].device)}
        pairs = zip(self._optimizer.param_groups, self.rates, strict=True)
        groups = [group | own | {"lr": rate} for group, rate in pairs]
        self._twin.__dict__ = vars(self._optimizer) | {"param_groups": groups}
        vars(self._twin).pop("step", None)
        _torch_private.stand_in_for(self._optimizer, self._twin)
        return self._twin


def weights_of(*optimizers: Optimizer) -> list[Tensor]:
    """Lists the optimizers' weights that are not frozen."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [p for group in groups for p in group["params"] if p.requires_grad]


@contextlib.contextmanager
def frozen(weights: list[Tensor]) -> Iterator[None]:
    """Freezes the weights within the block, so that autograd saves nothing for their gradients."""
    try:
        for weight in weights:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)
