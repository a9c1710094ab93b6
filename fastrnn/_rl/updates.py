"""What the adapters share to run a framework's gradient steps as CUDA graphs."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastrnn._rl.graphs import CudaGraph, Graphs, cuda
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.optimizers import FusedAdam
from fastrnn._rl.step import GraphedStep

_RATE_FACTOR = 1.5  # of the adaptive schedule, in rsl_rl and in rl_games


class Steps:
    """The gradient steps of one optimizer. `mode` is the configuration's `cuda_graph`."""

    fused: FusedAdam

    def __init__(self, name: str, mode: CudaGraph, device: torch.device) -> None:
        if mode != "auto" and not isinstance(mode, bool):
            raise ValueError(f"expected cuda_graph to be 'auto', True or False, found {mode!r}")
        self.is_graphed = bool(mode) and cuda.serves(device)
        self._name, self._mode, self._device = name, mode, device
        self._step = GraphedStep(Graphs(mode, device), device)
        self._refusals: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Steps, (self._name, self._mode, self._device)

    def prepare(
        self,
        function: Callable[..., Any],
        optimizer: Optimizer,
        conditions: Callable[[], Conditions],
    ) -> Callable[..., Any]:
        """Wraps `function` for one update. `function` must step `fused.twin()` and any scaler."""
        no_scaler = torch.amp.GradScaler(self._device.type, enabled=False)
        step = self._step.prepare(self._name, function, [optimizer], no_scaler, conditions)
        self.fused = self._step.fused[optimizer]
        return step

    def refuse(self, cause: str) -> None:
        """Reports why the framework's own steps run in place of a graph. It warns or raises."""
        message = f"{self._name} cannot be a CUDA graph: {cause}"
        if self._mode is True:
            raise RuntimeError(f"{message}. With cuda_graph='auto' it would run eagerly")
        if self.is_graphed and cause not in self._refusals:
            self._refusals.add(cause)
            warnings.warn(
                f"{message}. It runs eagerly. Set cuda_graph=False to silence this", stacklevel=2
            )


class Copies(dict[object, Tensor]):
    """Keeps copies at fixed addresses of tensors that a framework makes anew for each update."""

    def of(self, key: object, tensor: Tensor) -> Tensor:
        kept = self.get(key)
        if kept is None or (kept.shape, kept.dtype) != (tensor.shape, tensor.dtype):
            kept = self[key] = torch.empty_like(tensor)
        return kept if kept is tensor else kept.copy_(tensor.detach())

    def hold_buffers(self, module: nn.Module) -> None:
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, self.of((module, name), buffer))


def objection_to(optimizer: Optimizer) -> str | None:
    """Returns why a graph cannot step `optimizer`, or None."""
    if FusedAdam.serves(optimizer):
        return None
    return f"expected torch's Adam or AdamW with its own step, found {type(optimizer).__name__}"


def adapt_rate(rate: Tensor, falls: Tensor, rises: Tensor, least: float, most: float) -> None:
    """Takes one step of the adaptive schedule, in place and with no read from the device."""
    lower, higher = (rate / _RATE_FACTOR).clamp(min=least), (rate * _RATE_FACTOR).clamp(max=most)
    rate.copy_(torch.where(falls, lower, torch.where(rises, higher, rate)))
