"""Averages tensors over the processes of a distributed run."""

import torch
from torch import Tensor

from fastrnn import _torch_private
from fastrnn._rl.graphs import on_host


def average(tensors: list[Tensor], world_size: int) -> None:
    """Averages the tensors over all ranks in place, with one all-reduce outside any graph."""
    if world_size > 1 and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / world_size
        on_host(lambda: torch.distributed.all_reduce(flat))
        parts = zip(flat.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
        _torch_private.foreach_copy_(tensors, [part.view(t.shape).to(t.dtype) for part, t in parts])
