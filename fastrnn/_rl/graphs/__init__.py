"""Runs an agent's functions as CUDA graphs where that is shown to be safe, and eagerly elsewhere.

A function has a variant for each shape of its arguments. Every call of one is a real step:

    call 1      eager: lazy layers, optimizer state and kernels come into being
    calls 2, 3  eager and watched: they must read nothing back, and issue the very same ops
    call 4      captured, compared with an eager call, both undone, and then replayed
    later       replayed, until something that the graph holds fixed changes; eager while there are
                hooks; and now and then compared again, after which it starts over

A function's graphs share one pool of memory. That is safe in any order of replays, since its
arguments and all that it changes lie outside the pool, and its results are copied out at once.
"""

import collections
import functools
import gc
import time
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch

from fastrnn import _torch_private
from fastrnn._rl.graphs import cuda
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.graphs.host import NotCapturable, named, on_host
from fastrnn._rl.graphs.variant import Variant, split
from fastrnn._rl.graphs.watch import FOREIGN_DRAWS, Watch

__all__ = ["CudaGraph", "Graphs", "on_host"]

CudaGraph = Literal["auto"] | bool
Result = TypeVar("Result")

_MOST_VARIANTS = 8  # of a function; an agent needs three at most, for one number of rows
_DELAY_TO_TELL = 32  # calls; the delay reaches this after five wasted captures in a row
# A function is compared again after this many times what its checks and captures took. An agent
# has up to four functions, so they take under 1% of a run.
_TIME_BETWEEN_CHECKS = 500


class _Function:
    """The variants of one graphed function, and what is known about it."""

    def __init__(self) -> None:
        self.variants: dict[tuple[Any, ...], Variant] = {}
        self.refusal: str | None = None
        self.change: str | None = None  # what has made the latest call start over
        self.differentiates = True  # until a watch tells
        self.next_check = 0.0  # on `time.monotonic`

    def variant(self, shapes: tuple[Any, ...], fixed: object, held: Conditions) -> Variant:
        variant = self.variants.get(shapes)
        self.change = variant.change(fixed, held) if variant else None
        if variant is None or self.change:
            variant = self.variants[shapes] = Variant(fixed, variant.next_delay() if variant else 1)
            if len(self.variants) > _MOST_VARIANTS:
                del self.variants[next(iter(self.variants))]
        variant.conditions = held
        return variant

    def pool(self) -> object:
        """Returns a memory pool for a capture. torch reuses one only while it has a graph."""
        live = (variant.recording for variant in self.variants.values())
        return next((each.pool for each in live if each), None) or torch.cuda.graph_pool_handle()

    def release(self) -> None:
        """Drops all of the function's graphs, to free their pool. Later calls capture again."""
        for variant in self.variants.values():
            variant.recording = None


class Graphs:
    def __init__(self, mode: CudaGraph, device: torch.device) -> None:
        if mode is True and not cuda.serves(device):
            raise RuntimeError(
                f"expected a CUDA device for CUDA graphs, found {device}: use cuda_graph='auto'"
            )
        self._mode, self._device = mode, device
        self._enabled = bool(mode) and cuda.serves(device)
        self._functions = collections.defaultdict[str, _Function](_Function)
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, (self._mode, self._device)  # a copy of an agent captures its own

    def call(
        self,
        name: str,
        conditions: Callable[[], Conditions],
        function: Callable[..., Result],
        *arguments: Any,
    ) -> Result:
        """Returns `function(*arguments)`, from a graph if possible. The caller owns the result.

        `function` must set its own gradient mode. Tensors among the arguments are copied in for
        each replay. A change of any other argument, of the `conditions`, or of a value that users'
        code reads, leads to a new capture.
        """
        if not self._enabled:
            return function(*arguments)
        known = self._functions[name]
        if known.refusal:
            return self._eagerly(known, function, arguments)
        try:
            result, cause = self._attempt(name, conditions, function, arguments)
        except NotCapturable as refusal:
            cause = str(refusal)
        else:
            if cause:
                self._refuse(name, cause)
            return cast(Result, result)
        # Run outside the `except` block, whose traceback holds all the attempt's memory.
        for each in self._functions.values():
            each.release()
        gc.collect()
        result = self._eagerly(known, function, arguments)  # an error here is the function's own
        self._refuse(name, cause)
        return result

    def _attempt(
        self,
        name: str,
        conditions: Callable[[], Conditions],
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
    ) -> tuple[Any, str | None]:
        """Makes the call. Returns its result, and any reason why it cannot be a graph.

        If this raises `NotCapturable`, the call has been undone.
        """
        known = self._functions[name]
        if _torch_private.MISSING:
            raise NotCapturable(f"this torch lacks {_torch_private.MISSING[0]}")
        try:
            fixed, tensors = split(arguments)
            shapes = tuple([(tensor.shape, tensor.dtype) for tensor in tensors])
            variant = known.variant(shapes, fixed, conditions())
        except Exception as error:
            raise NotCapturable.of("comparing its settings", error) from error
        if hook := variant.hook():
            known.release()
            title = getattr(hook, "__qualname__", type(hook).__name__)
            self._warn(name, f"a replay would not call the hook {title}", " while there are hooks")
            return self._eagerly(known, function, arguments), None
        variant.calls += 1
        if known.change and variant.delay >= _DELAY_TO_TELL:
            self._warn(name, f"{named(known.change)} keeps changing", " until that stops")
        began = time.monotonic()
        if variant.recording and began < known.next_check:
            variant.take(tensors)
            return variant.recording.replay(), None
        if not variant.compared:
            known.release()  # an eager call cannot use the pool, and there may be no room for both
        if variant.calls <= variant.delay:
            result = self._eagerly(known, function, arguments)
            variant.conditions = conditions()
            return result, None
        # Tensors made here, such as the generator's state, outlive the caller's inference mode.
        with torch.inference_mode(False), torch.no_grad():
            call = variant.bind(function, arguments, tensors)
            outcome = self._advance(known, variant, call, conditions)
        now = time.monotonic()
        known.next_check = max(known.next_check, now) + _TIME_BETWEEN_CHECKS * (now - began)
        return outcome or self._attempt(name, conditions, function, arguments)

    def _advance(
        self,
        known: _Function,
        variant: Variant,
        call: functools.partial[Any],
        conditions: Callable[[], Conditions],
    ) -> tuple[Any, str | None] | None:
        """Takes the next step towards a checked graph. Returns None if the call was not made."""
        if variant.recording:
            variant.compare_again(call, known.release, self._device)
            known.variants.clear()
            return None
        if variant.needs_watching():
            with cuda.on_side_stream(self._device):
                watch = Watch(self._device)
                outcome = variant.watch(watch, call, conditions)
            known.differentiates = watch.differentiates
            return outcome
        variant.capture(call, known.pool(), self._device)
        assert variant.recording
        return variant.recording.replay(), None

    def _eagerly(
        self, known: _Function, function: Callable[..., Result], arguments: tuple[Any, ...]
    ) -> Result:
        """Calls the function without a graph.

        A function that takes gradients stays on the side stream, where it first took them.
        """
        if (known.refusal and not known.differentiates) or _torch_private.MISSING:
            return function(*arguments)
        with cuda.on_side_stream(self._device):
            return function(*arguments)

    def _refuse(self, name: str, cause: str) -> None:
        self._functions[name].variants.clear()
        if self._mode is True:
            message = f"{name} cannot be a CUDA graph: {cause}"
            raise RuntimeError(f"{message}. With cuda_graph='auto' it would run eagerly")
        self._functions[name].refusal = cause
        if cause == FOREIGN_DRAWS:  # any function's capture would make them raise
            self._enabled = False
            self._functions.clear()
        self._warn(name, cause)

    def _warn(self, name: str, cause: str, when: str = "") -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            message = f"{name} cannot be a CUDA graph: {cause}. It runs eagerly{when}"
            warnings.warn(f"{message}. Set cuda_graph=False to silence this", stacklevel=2)
