"""Runs an agent's functions as CUDA graphs where that is shown to be safe, and eagerly elsewhere.

A function has a variant for each shape of its arguments. Every call of one is a real step:

    call 1      eager: lazy layers, optimiser state and kernels come into being
    calls 2, 3  eager and watched: they must read nothing back, and issue the very same ops
    call 4      captured, compared with an eager call, both undone, and then replayed
    later       replayed, until something that the graph holds fixed changes

All the graphs share one pool of memory, which is safe since each result is copied out at once.
"""

import functools
import gc
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from fastrnn.skrl._graphs import cuda, recording
from fastrnn.skrl._graphs.conditions import Conditions
from fastrnn.skrl._graphs.host import Obstacle, as_obstacle, on_host
from fastrnn.skrl._graphs.watch import FOREIGN_DRAWS, Watch

__all__ = ["CudaGraph", "Graphs", "on_host"]

CudaGraph = Literal["auto"] | bool
Returned = TypeVar("Returned")

_WATCHED_CALLS = 2
_CALLS_TO_PAY = 50  # an estimate of what watching, comparing and capturing cost, in eager calls
_MOST_VARIANTS = 8  # an agent needs six at most, for one number of rows


class Graphs:
    def __init__(self, mode: CudaGraph, device: torch.device) -> None:
        if mode is True and not cuda.serves(device):
            raise RuntimeError(
                f"expected a CUDA device for CUDA graphs, found {device}: use cuda_graph='auto'"
            )
        self._mode, self._device = mode, device
        self._enabled = bool(mode) and cuda.serves(device)
        self._variants: dict[tuple[Any, ...], _Variant] = {}  # the least recently used first
        self._refused: dict[str, str] = {}  # the cause, by the function's name

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, (self._mode, self._device)  # a copy of an agent captures its own

    def run(
        self,
        name: str,
        conditions: Callable[[], Conditions],
        function: Callable[..., Returned],
        *arguments: Any,
    ) -> Returned:
        """`function(*arguments)`, which sets its own gradient mode. The result is the caller's.

        Tensors among the arguments reach each replay. A change of any other argument, or of the
        `conditions`, leads to a new capture.
        """
        if not self._enabled or name in self._refused:
            return function(*arguments)
        try:
            returned, cause = self._call(name, conditions, function, arguments)
        except Obstacle as obstacle:
            cause = str(obstacle)
        else:
            if cause:
                self._refuse(name, cause)
            return cast(Returned, returned)
        # Outside the handler, whose traceback holds all the memory of the attempt.
        self._release()
        gc.collect()
        returned = function(*arguments)  # if this raises too, graphs are not to blame
        self._refuse(name, cause)
        return returned

    def _call(
        self,
        name: str,
        conditions: Callable[[], Conditions],
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
    ) -> tuple[Any, str | None]:
        """The result, and any obstacle that the call met. One that is raised has left no trace."""
        with as_obstacle("comparing its arguments"):
            fixed, tensors = _split(arguments)
            key = name, *[(tensor.shape, tensor.dtype) for tensor in tensors]
            variant = self._variant(key, fixed, conditions())
        variant.calls += 1
        if variant.recording:
            with torch.no_grad():
                recording.copy(variant.inputs, tensors)
                return variant.recording.replay(), None
        if variant.calls <= variant.delay:
            with cuda.aside(self._device):
                returned = function(*arguments)
            variant.conditions = conditions()
            return returned, None
        # What is made here outlives a caller's inference mode, the generator's state included.
        with torch.inference_mode(False), torch.no_grad():
            call = variant.bind(function, arguments, tensors)
            if len(variant.watches) < _WATCHED_CALLS:
                return variant.watch(call, conditions, self._device)
            return variant.capture(call, self._pool(), self._device).replay(), None

    def _variant(self, key: tuple[Any, ...], fixed: object, held: Conditions) -> "_Variant":
        variant = self._variants.get(key)
        if variant is None or (variant.fixed, variant.conditions) != (fixed, held):
            # Its first call cannot be undone, so it must find the room that an eager agent has.
            if any(each.recording for other, each in self._variants.items() if other[0] == key[0]):
                self._release()
            variant = _Variant(fixed, variant.next_delay() if variant else 1)
        variant.conditions = held
        self._variants.pop(key, None)
        self._variants[key] = variant
        if len(self._variants) > _MOST_VARIANTS:
            del self._variants[next(iter(self._variants))]
        return variant

    def _pool(self) -> object:
        """torch lets a capture join a pool only while a graph in it lives."""
        live = (variant.recording for variant in self._variants.values())
        return next((each.pool for each in live if each), None) or torch.cuda.graph_pool_handle()

    def _release(self) -> None:
        """Gives back the pool, which takes all of its graphs. They are captured again when due."""
        for variant in self._variants.values():
            variant.recording, variant.watches = None, []

    def _refuse(self, name: str, cause: str) -> None:
        self._release()
        self._variants = {key: each for key, each in self._variants.items() if key[0] != name}
        message = f"{name} cannot be a CUDA graph: {cause}"
        if self._mode is True:
            raise RuntimeError(f"{message}. With cuda_graph='auto' it would run eagerly")
        known, self._refused[name] = cause in self._refused.values(), cause
        self._enabled = cause != FOREIGN_DRAWS  # any function's capture would make them raise
        if not known:
            warnings.warn(f"{message}. It runs eagerly; cuda_graph=False says so", stacklevel=2)


class _Variant:
    """A function for one shape of its arguments, on its way to a graph."""

    def __init__(self, fixed: object, delay: int) -> None:
        self.fixed, self.conditions = fixed, Conditions()
        self.calls, self.delay = 0, delay  # the second: calls before it is watched
        self.watches: list[Watch] = []
        self.recording: recording.Recording | None = None
        self.inputs: list[Tensor] = []  # its own, in place of the arguments' tensors

    def next_delay(self) -> int:
        """It doubles while captures do not pay, as when a setting is annealed at each update."""
        if self.calls >= self.delay + _CALLS_TO_PAY:
            return 1
        return 2 * self.delay if self.calls > self.delay else self.delay

    def bind(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], tensors: list[Tensor]
    ) -> Callable[[], Any]:
        """The call, with its tensors at the same addresses each time."""
        with as_obstacle("copying its arguments"):
            self.inputs = self.inputs or list(map(torch.empty_like, tensors))
            recording.copy(self.inputs, tensors)
        own = iter(self.inputs)
        return functools.partial(function, *_replace_tensors(arguments, lambda _: next(own)))

    def watch(
        self, call: Callable[[], Any], conditions: Callable[[], Conditions], device: torch.device
    ) -> tuple[Any, str | None]:
        with cuda.aside(device):
            watch = Watch(device)
            with watch.undone_if_failing():
                returned = recording.Results(watch.run(call)).cloned()
                before, self.conditions = self.conditions, conditions()
                cause = watch.obstacle or self.conditions.change_from(before)
        self.watches.append(watch)
        return returned, cause or watch.change_from(self.watches[0])

    def capture(
        self, call: Callable[[], Any], pool: object, device: torch.device
    ) -> recording.Recording:
        written, self.watches = self.watches[-1].before.tensors(), []
        self.recording = recording.capture(call, written, pool, device)
        return self.recording


def _split(arguments: tuple[Any, ...]) -> tuple[object, list[Tensor]]:
    """The arguments with a number in each tensor's place, and the tensors."""
    tensors: list[Tensor] = []

    def number(tensor: Tensor) -> object:
        tensors.append(tensor)
        return Tensor, len(tensors)

    return _replace_tensors(arguments, number), tensors


def _replace_tensors(tree: Any, replace: Callable[[Tensor], object]) -> Any:
    """In the agents' own arguments. It runs before each replay, where torch's pytree is slow."""
    kind = type(tree)
    if kind is dict:
        return {key: _replace_tensors(item, replace) for key, item in tree.items()}
    if kind is list or kind is tuple:
        return kind([_replace_tensors(item, replace) for item in tree])
    return replace(tree) if issubclass(kind, Tensor) else tree
