"""Watches an eager call for what a replay would get wrong."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fastrnn.skrl._graphs import host

_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Watch(TorchDispatchMode):
    """Lists a call's ops, with their numbers and the addresses of the tensors that predate it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.obstacle: str | None = None
        self.written: list[Tensor] = []  # those that predate the call
        self._ops: list[tuple[str, list[Any], str]] = []
        self._made: set[int] = set()
        self._given: dict[int, Tensor] = {}  # kept, so that no later tensor takes their address
        self._device, self._paused = device, False

    def run(self, function: Callable[[], Any]) -> Any:
        with self, host.handled_by(self._unwatched):
            return function()

    def change_from(self, earlier: "Watch") -> str | None:
        for own, other in zip(self._ops, earlier._ops, strict=False):
            if own[:2] != other[:2]:
                return f"{own[0]} at {own[2]} gets another number or tensor at each call"
        return None if len(self._ops) == len(earlier._ops) else "its ops differ from call to call"

    def _unwatched(self, action: host.Action) -> None:
        self._paused = True
        try:
            action()
        finally:
            self._paused = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or op.namespace == "profiler":
            return op(*args, **kwargs)
        where = _caller()
        if op is torch.ops.aten.lift_fresh.default and args[0].is_cpu and not args[0].dim():
            self._made.add(_storage(args[0]))  # only a number, as in `x[0] = 1`
            self._ops.append(("a number", [repr(args[0].item())], where))
            return op(*args)
        if self.obstacle is None and (fault := _fault(op, args, kwargs)):
            self.obstacle = f"{op} at {where} {fault}"
        leaves = pytree.tree_leaves((args, kwargs))
        self._ops.append((str(op), list(map(self._describe, leaves)), where))
        self.written += [t for t in _written(op, args, kwargs) if _storage(t) in self._given]

        returned = op(*args, **kwargs)
        results = [leaf for leaf in pytree.tree_leaves(returned) if isinstance(leaf, Tensor)]
        self._made.update(set(map(_storage, results)) - self._given.keys())
        # The host's part runs during a capture, so the trial would pass, and then never again.
        sources = [t for t in leaves if isinstance(t, Tensor) and _storage(t) in self._given]
        if torch.Tag.nondeterministic_seeded in op.tags:
            sources += results[:1]
        if self.obstacle is None and any(t.device.type != self._device.type for t in sources):
            self.obstacle = f"{op} at {where} works on a tensor that is not on {self._device}"
        return returned

    def _describe(self, leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return repr(leaf)  # which equals itself for a NaN too
        if _storage(leaf) in self._made or not leaf.numel():
            return leaf.shape
        self._given[_storage(leaf)] = leaf
        return leaf.shape, leaf.data_ptr()


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _fault(op: Any, args: Any, kwargs: Any) -> str | None:
    name = op.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        reads = any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        reads = not _READING.isdisjoint(op.tags)
    if reads:
        return "reads from the device, as a loop over the pieces of a batch does"
    if name == "lift_fresh":
        return "makes a tensor from the host's data: make it once, in the constructor"
    if name == "_to_copy" and kwargs.get("device") not in (None, args[0].device):
        return "moves a tensor between devices"
    return None


def _written(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    schema = op._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    found = [
        given.get(argument.name)
        for argument in schema
        # Batch normalisation does not declare that it moves its statistics.
        if argument.name in ("running_mean", "running_var")
        or (argument.alias_info and argument.alias_info.is_write)
    ]
    return [leaf for leaf in pytree.tree_leaves(found) if isinstance(leaf, Tensor)]


def _caller() -> str:
    """The innermost line that is not torch's."""
    frame: Any = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").split(".")[0] == "torch":
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "backward"
