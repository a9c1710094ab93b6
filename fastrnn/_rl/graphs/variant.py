"""A function for one shape of its arguments, on its way to a graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrnn._rl.graphs import cuda, recording
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.graphs.host import failing_as_not_capturable
from fastrnn._rl.graphs.watch import Watch

_WATCHED_CALLS = 2
_CALLS_TO_PAY = 50  # an estimate of what watching, comparing and capturing cost, in eager calls


class Variant:
    def __init__(self, fixed: object, delay: int) -> None:
        self.fixed, self.conditions = fixed, Conditions()
        self.calls, self.delay = 0, delay  # the second: calls before it is watched
        self._watches: list[Watch] = []
        self.recording: recording.Recording | None = None
        self.compared = False  # whether a capture has equalled an eager call
        self._inputs: list[Tensor] = []  # its own, in place of the arguments' tensors

    def next_delay(self) -> int:
        """It doubles while captures do not pay, as when a setting is annealed at each update."""
        if self.calls >= self.delay + _CALLS_TO_PAY:
            return 1
        return 2 * self.delay if self.calls > self.delay else self.delay

    def needs_watching(self) -> bool:
        return not self.compared and len(self._watches) < _WATCHED_CALLS

    def take(self, tensors: list[Tensor]) -> None:
        for own, tensor in zip(self._inputs, tensors, strict=True):
            own.copy_(tensor.detach() if tensor.requires_grad else tensor)

    def bind(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], tensors: list[Tensor]
    ) -> Callable[[], Any]:
        """The call, with its tensors at the same addresses each time."""
        with failing_as_not_capturable("copying its arguments"):
            self._inputs = self._inputs or list(map(torch.empty_like, tensors))
            self.take(tensors)
        own = iter(self._inputs)
        return functools.partial(function, *_replace_tensors(arguments, lambda _: next(own)))

    def watch(
        self, call: Callable[[], Any], conditions: Callable[[], Conditions], device: torch.device
    ) -> tuple[Any, str | None]:
        with cuda.on_side_stream(device):
            watch = Watch(device)
            with watch.undone_if_failing():
                returned = recording.Results(watch.observe(call)).cloned()
                before, self.conditions = self.conditions, conditions()
                cause = watch.cause or self.conditions.change_from(before)
        self._watches.append(watch)
        return returned, cause or watch.change_from(self._watches[0])

    def capture(
        self, call: Callable[[], Any], pool: object, device: torch.device
    ) -> recording.Recording:
        with failing_as_not_capturable("its capture"), cuda.on_side_stream(device):
            record = functools.partial(recording.record, call, pool, device)
            if self.compared:
                self.recording = record()
            else:
                written, self._watches = self._watches[-1].before.tensors(), []
                self.recording = recording.compare(record, call, written, device)
        self.compared = True
        return self.recording


def split(arguments: tuple[Any, ...]) -> tuple[object, list[Tensor]]:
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
