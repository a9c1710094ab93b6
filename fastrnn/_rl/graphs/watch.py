"""Watches an eager call for what a replay would get wrong."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from fastrnn import _torch_private
from fastrnn._rl.graphs import host
from fastrnn._rl.graphs.recording import tensors_in
from fastrnn._rl.graphs.snapshot import Snapshot
from fastrnn._rl.graphs.user_code import Callers

# During a capture, torch 2.11 and earlier raise at such a draw. In later versions, the draw spoils
# the comparison.
FOREIGN_DRAWS = (
    "something else, such as another thread, draws from the GPU's default generator meanwhile: "
    "give it a torch.Generator of its own"
)

_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# Most ops hand a number in a CPU tensor to their kernel. These copy it to the device, and wait.
_UPLOADING = ("copy_", "where", *_INDEXING)
# These modules copy the random state on the CPU for activation checkpoints, which is harmless.
_RANDOM_STATE_MODULES = ("torch.random", "torch.cuda.random")


class Watch(_torch_private.DispatchMode):  # type: ignore[misc]
    """Lists a call's ops, with their numbers and the addresses of the tensors that predate it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.cause: str | None = None
        self.before = Snapshot(device)  # of the older tensors that the call writes
        self.callers = Callers()
        self.differentiates = False
        self._ops: list[tuple[str, list[Any], str]] = []
        self._made: set[int] = set()
        # Keyed by address. Holding the tensors stops a later tensor from reusing an address.
        self._given: dict[int, Tensor] = {}
        self._numbers: dict[int, Tensor] = {}  # on the CPU wherever the call runs, as in `x[0] = 1`
        self._device = device
        self._own_states = {self._random_state()}  # activation checkpoints go back to earlier ones
        self._on_host = self._communicated = False

    def observe(self, function: Callable[[], Any]) -> Any:
        with self, host.handled_by(self._unwatched):
            returned = function()
        self._check_random_state()
        return returned

    def given(self) -> list[Tensor]:
        """Returns the tensors that the call uses, and that existed before it."""
        return list(self._given.values())

    @contextlib.contextmanager
    def undone_if_failing(self) -> Iterator[None]:
        """Undoes a call that raises, so it can run again eagerly. Some fail only if watched."""
        try:
            yield
        except Exception as error:
            if self._on_host or self._communicated:  # neither can be undone
                raise
            self.before.restore()
            raise host.NotCapturable.of("watching it", error) from error

    def change_from(self, earlier: "Watch") -> str | None:
        for own, other in zip(self._ops, earlier._ops, strict=False):
            if own[:2] != other[:2]:
                return f"{own[0]} at {own[2]} gets another number or tensor at each call"
        return None if len(self._ops) == len(earlier._ops) else "its ops differ from call to call"

    def _unwatched(self, action: host.Action) -> None:
        self._on_host = True
        action()
        self._on_host = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._communicated |= op.namespace == "c10d"
        if self._on_host or op.namespace == "profiler":
            return op(*args, **kwargs)
        frames = list(_frames())
        if any(frame.f_globals.get("__name__") in _RANDOM_STATE_MODULES for frame in frames):
            return op(*args, **kwargs)
        for frame in frames:
            self.callers.add(frame)
        where = _innermost_line(frames)
        self.differentiates |= torch.is_grad_enabled()
        if op is torch.ops.aten.lift_fresh.default and args[0].is_cpu and not args[0].dim():
            self._numbers[_storage(args[0])] = args[0]
            self._made.add(_storage(args[0]))
            self._ops.append(("a number", [repr(args[0].item())], where))
            return op(*args)
        leaves = _torch_private.pytree.tree_leaves((args, kwargs))
        self._ops.append((str(op), list(map(self._describe, leaves)), where))
        for tensor in _written(op, args, kwargs):
            if _storage(tensor) in self._given:
                self.before.add(tensor)

        may_draw = _draws(op) or op.namespace != "aten"
        if may_draw:
            self._check_random_state()
        returned = op(*args, **kwargs)
        if may_draw:
            self._own_states.add(self._random_state())
        results = tensors_in(returned)
        self._made.update(set(map(_storage, results)) - self._given.keys())
        fault = _fault(op, args, kwargs) or self._host_fault(op, tensors_in(leaves), results)
        if fault and not self.cause:
            self.cause = f"{op} at {where} {fault}"
        return returned

    def _random_state(self) -> bytes:
        return bytes(torch.cuda.get_rng_state(self._device).tolist())

    def _check_random_state(self) -> None:
        if self._random_state() not in self._own_states:
            self.cause = FOREIGN_DRAWS

    def _host_fault(self, op: Any, inputs: list[Tensor], results: list[Tensor]) -> str | None:
        def on_host(tensor: Tensor) -> bool:
            return tensor.device.type != self._device.type or _storage(tensor) in self._numbers

        hosts = list(filter(on_host, inputs))
        # Work on the host runs during the capture but in no replay, and the comparison misses that.
        if any(_storage(t) in self._given for t in hosts) or (_draws(op) and on_host(results[0])):
            return f"works on a tensor that is not on {self._device}"
        uploads = op.overloadpacket.__name__ in _UPLOADING
        if len(hosts) < len(inputs) and any(uploads or tensor.dim() for tensor in hosts):
            return "copies from the host, as `x[0] = 1` does: use `fill_` or `index_fill_` for that"
        return None

    def _describe(self, leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return repr(leaf)  # which equals itself for a NaN too
        if _storage(leaf) in self._made or not leaf.numel():
            return leaf.shape
        self._given[_storage(leaf)] = leaf
        return leaf.shape, leaf.data_ptr()


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _draws(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _fault(op: Any, args: Any, kwargs: Any) -> str | None:
    name = op.overloadpacket.__name__
    if name in _INDEXING:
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
    schema = _torch_private.schema_of(op).arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    found = [
        given.get(argument.name)
        for argument in schema
        # Batch normalisation does not declare that it moves its statistics.
        if argument.name in ("running_mean", "running_var")
        or (argument.alias_info and argument.alias_info.is_write)
    ]
    return tensors_in(found)


def _frames() -> Iterator[FrameType]:
    """Yields the watched call's frames from the innermost, without those of this file."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not Watch.observe.__code__:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def _innermost_line(frames: list[FrameType]) -> str:
    """Returns the innermost file and line outside torch. Autograd's thread has none."""
    for frame in frames:
        if frame.f_globals.get("__name__", "").partition(".")[0] != "torch":
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return "backward"
