"""Keeps the processes of a distributed run alike. Alone, these do nothing."""

from collections.abc import Iterable

import torch
from skrl import config
from skrl.resources.preprocessors.torch import RunningStandardScaler
from torch import Tensor

from fastrnn._rl.graphs import on_host


def average(tensors: list[Tensor]) -> None:
    """In place, with one all-reduce, which stays outside any graph."""
    if config.torch.is_distributed and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / config.torch.world_size
        on_host(lambda: torch.distributed.all_reduce(flat))
        parts = zip(flat.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
        torch._foreach_copy_(tensors, [part.view(t.shape).to(t.dtype) for part, t in parts])


def pool(scalers: Iterable[object]) -> None:
    """Gives each running scaler the mean and variance of all processes' data together."""
    if config.torch.is_distributed:
        running = [scaler for scaler in scalers if isinstance(scaler, RunningStandardScaler)]
        squares = [s.running_variance + s.running_mean.square() for s in running]
        average([scaler.running_mean for scaler in running] + squares)
        for scaler, square in zip(running, squares, strict=True):
            scaler.running_variance.copy_((square - scaler.running_mean.square()).clamp(min=0))
