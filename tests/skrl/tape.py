"""Stands in for CUDA graphs on the CPU: a tape of ops, replayed on the same storages.

As on a GPU, a capture changes no tensor and draws no number, a read fails it, and a replay runs
none of the Python around the ops.
"""

import weakref
from typing import ClassVar

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.training import stand_in


def tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def pinned(tree):
    """The same memory, whatever is done to the tensor objects later."""

    def pin(t):
        return t.new_empty(0).set_(t.untyped_storage(), t.storage_offset(), t.shape, t.stride())

    return pytree.tree_map_only(torch.Tensor, pin, tree)


class Tape(TorchDispatchMode):
    replays = 0
    captured: ClassVar = weakref.WeakSet()

    def capture_begin(self, pool, capture_error_mode):
        assert capture_error_mode == "thread_local"
        self.ops, self.before, self.made, self.pool = [], {}, {}, pool
        self.random_state = torch.get_rng_state()
        self.__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero"):
            raise RuntimeError("operation not permitted when stream is capturing")
        given = pinned((args, kwargs or {}))
        addresses = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors(given)}
        for address, storage in addresses.items():
            if address not in self.made and address not in self.before:
                self.before[address] = storage, storage.clone()
        returned = op(*args, **kwargs or {})
        if not op.is_view and op.namespace != "profiler" and torch.Tag.inplace_view not in op.tags:
            results = tensors(pinned(returned))
            new = [t if t.untyped_storage().data_ptr() not in addresses else None for t in results]
            self.made |= {t.untyped_storage().data_ptr(): t for t in new if t is not None}
            self.ops.append((op, given, new))
        return returned

    def capture_end(self):
        self.__exit__(None, None, None)
        torch.set_rng_state(self.random_state)
        for storage, values in self.before.values():
            storage.copy_(values)
        self.before.clear()
        Tape.captured.add(self)
        self.spoil()

    def spoil(self):
        """As another graph of its pool may."""
        for tensor in self.made.values():
            if tensor.is_floating_point():
                tensor.fill_(torch.nan)

    @torch.no_grad()
    def replay(self):
        Tape.replays += 1
        for op, (args, kwargs), new in self.ops:
            for home, result in zip(new, tensors(op(*args, **kwargs)), strict=True):
                if home is not None:
                    home.copy_(result)


def installed():
    return stand_in.installed(Tape)
