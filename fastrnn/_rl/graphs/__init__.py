"""Runs an agent's functions as CUDA graphs where that is shown to be safe, and eagerly elsewhere.

A function has a variant for each shape of its arguments. Every call of one is a real step:

    call 1      eager: lazy layers, optimizer state and kernels come into being
    calls 2, 3  eager and watched: they must read nothing back, and issue the very same ops
    call 4      captured, compared with an eager call, both undone, and then replayed
    later       replayed, until something that the graph holds fixed changes

All the graphs share one pool of memory. That is safe in any order of replays, since a function's
arguments and all that it changes lie outside the pool, and its results are copied out at once.
"""

import gc
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch

from fastrnn._rl.graphs import cuda
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.graphs.host import NotCapturable, on_host
from fastrnn._rl.graphs.variant import Variant, split
from fastrnn._rl.graphs.watch import FOREIGN_DRAWS

__all__ = ["CudaGraph", "Graphs", "on_host"]

CudaGraph = Literal["auto"] | bool
Returned = TypeVar("Returned")

_MOST_VARIANTS = 8  # an agent needs seven at most, for one number of rows


class Graphs:
    def __init__(self, mode: CudaGraph, device: torch.device) -> None:
        if mode is True and not cuda.serves(device):
            raise RuntimeError(
                f"expected a CUDA device for CUDA graphs, found {device}: use cuda_graph='auto'"
            )
        self._mode, self._device = mode, device
        self._enabled = bool(mode) and cuda.serves(device)
        self._variants: dict[tuple[Any, ...], Variant] = {}
        self._pooled: set[str] = set()  # the functions that have taken memory from the pool
        self._refused: dict[str, str] = {}  # the cause, by the function's name

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, (self._mode, self._device)  # a copy of an agent captures its own

    def call(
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
            returned, cause = self._attempt(name, conditions, function, arguments)
        except NotCapturable as refusal:
            cause = str(refusal)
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

    def _attempt(
        self,
        name: str,
        conditions: Callable[[], Conditions],
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
    ) -> tuple[Any, str | None]:
        """The result, and any obstacle met on the way. If it raises one, the call is undone."""
        try:
            fixed, tensors = split(arguments)
            key = name, *[(tensor.shape, tensor.dtype) for tensor in tensors]
            variant = self._variant(key, fixed, conditions())
        except Exception as error:
            raise NotCapturable.of("comparing its settings", error) from error
        variant.calls += 1
        if variant.recording:
            variant.take(tensors)
            return variant.recording.replay(), None
        if not variant.compared and name in self._pooled:
            self._release()  # an eager call cannot use the pool, and there may be no room for both
        if variant.calls <= variant.delay:
            with cuda.on_side_stream(self._device):
                returned = function(*arguments)
            variant.conditions = conditions()
            return returned, None
        # What is made here outlives a caller's inference mode, the generator's state included.
        with torch.inference_mode(False), torch.no_grad():
            call = variant.bind(function, arguments, tensors)
            if variant.needs_watching():
                return variant.watch(call, conditions, self._device)
            self._pooled.add(name)
            return variant.capture(call, self._pool(), self._device).replay(), None

    def _variant(self, key: tuple[Any, ...], fixed: object, held: Conditions) -> Variant:
        variant = self._variants.get(key)
        if variant is None or (variant.fixed, variant.conditions) != (fixed, held):
            variant = self._variants[key] = Variant(fixed, variant.next_delay() if variant else 1)
            if len(self._variants) > _MOST_VARIANTS:
                del self._variants[next(iter(self._variants))]
        variant.conditions = held
        return variant

    def _pool(self) -> object:
        """torch lets a capture join a pool only while a graph in it lives."""
        live = (variant.recording for variant in self._variants.values())
        return next((each.pool for each in live if each), None) or torch.cuda.graph_pool_handle()

    def _release(self) -> None:
        """Gives back the pool, which takes all of its graphs. Each is captured at its next call."""
        self._pooled.clear()
        for variant in self._variants.values():
            variant.recording = None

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
