"""Keeps cuBLAS's workspaces for the capturing stream in a pool that is never given back.

A graph holds their addresses, and torch frees them whenever `torch.compile` captures a graph of its
own. Freed into this pool, their memory stays valid, and serves only later workspaces.
"""

from typing import Any

import torch

from fastrnn import _torch_private
from fastrnn._rl.graphs.host import NotCapturable

_pools: dict[int, tuple[Any, int]] = {}  # by device, with how many workspaces one claim makes
_TINY = 512  # bytes; the block of a claim's own tensor, which autograd's thread may free late


def claim(device: torch.device) -> int:
    """Allocates the current stream's missing workspaces in the pool. Returns the GPU's index."""
    # This thread and autograd's each have a workspace. The bias makes cuBLASLt allocate one too.
    with torch.inference_mode(False), torch.enable_grad():
        square = torch.ones(2, 2, device=device, requires_grad=True)
        index = square.device.index
        pool = _pools[index][0] if index in _pools else torch.cuda.graph_pool_handle()
        _torch_private.begin_allocating_to_pool(index, pool)
        try:
            # Autograd's thread has no context before its first kernel, here the negation's.
            torch.autograd.grad(-torch.addmm(square[0], square, square), square, square)
        finally:
            _torch_private.end_allocating_to_pool(index, pool)
    if index not in _pools:
        _pools[index] = pool, _count_in(pool)
    return index


def check(device: torch.device) -> None:
    """Claims the workspaces for a capture, and refuses the capture if one is outside the pool."""
    pool, whole = _pools[claim(device)]
    if _count_in(pool) < whole:
        raise NotCapturable("something in it, such as `torch.compile`, frees cuBLAS's workspaces")


def _count_in(pool: Any) -> int:
    segments = [each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == pool]
    blocks = [block for segment in segments for block in segment["blocks"]]
    return sum(each["state"] == "active_allocated" and each["size"] > _TINY for each in blocks)
