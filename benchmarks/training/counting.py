"""Counts what costs host time on a GPU: ops, and reads from the device. It needs no GPU."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_NO_LAUNCH = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "scalar_tensor")
_READING_OPS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2")
_READING_METHODS = ("tolist", "numpy", "cpu", "__array__")  # on the CPU, these reach no op


class Counts:
    """How often each op ran, and each kind of read, by name."""

    def __init__(self) -> None:
        self.ops, self.reads = collections.Counter[str](), collections.Counter[str]()


@contextlib.contextmanager
def counted() -> Iterator[Counts]:
    """Counts the block's ops and reads, without views and allocations."""
    counts = Counts()

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
            name = op.overloadpacket.__name__
            indices = args[1] if name in ("index", "index_put_", "index_put") else []
            masked = any(isinstance(i, Tensor) and i.dtype == torch.bool for i in indices)
            if masked or name in _READING_OPS:
                counts.reads[name] += 1
            elif not (op.is_view or name in _NO_LAUNCH or op.namespace == "profiler"):
                counts.ops[str(op.overloadpacket)] += 1
            return op(*args, **kw or {})

    class Methods(TorchFunctionMode):
        def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if (name := getattr(f, "__name__", "")) in _READING_METHODS:
                counts.reads[name] += 1
            return f(*args, **kwargs or {})

    with Ops(), Methods():
        yield counts
