"""Watches, captures and checks one function for one shape of its arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrnn._rl.graphs import cuda, recording
from fastrnn._rl.graphs.comparison import Comparison
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.graphs.footprint import Footprint
from fastrnn._rl.graphs.host import NotCapturable, failing_as_not_capturable, named
from fastrnn._rl.graphs.watch import Watch

_WATCHED_CALLS = 2
_CALLS_TO_PAY = 50  # an estimate of what watching, comparing and capturing cost, in eager calls


class Variant:
    def __init__(self, fixed: object, delay: int) -> None:
        self.fixed, self.conditions = fixed, Conditions()
        self.calls, self.delay = 0, delay  # `delay` eager calls come before the first watch
        self._watches: list[Watch] = []
        self.footprint: Footprint | None = None
        self.recording: recording.Recording | None = None
        self.compared = False  # whether a capture has equalled an eager call
        self._inputs: list[Tensor] = []  # fixed copies of the arguments' tensors

    def change(self, fixed: object, conditions: Conditions) -> str | None:
        """Returns the name of something fixed in the graph that has changed, or None."""
        if fixed != self.fixed:
            return "an argument"
        if conditions != self.conditions:
            return conditions.change_from(self.conditions)
        return self.footprint.change() if self.footprint else None

    def next_delay(self) -> int:
        """Returns how many eager calls the variant that replaces this one waits for.

        The delay doubles while graphs die too soon to repay their capture, as when a setting is
        annealed at each update.
        """
        if self.calls >= self.delay + _CALLS_TO_PAY:
            return 1
        return 2 * self.delay if self.calls > self.delay else self.delay

    def needs_watching(self) -> bool:
        return not self.compared and len(self._watches) < _WATCHED_CALLS

    def hook(self) -> object | None:
        """Returns a hook that a call would fire, or None. If there is one, watching starts over."""
        if hook := self.footprint and self.footprint.hook():
            self._watches.clear()
        return hook

    def take(self, tensors: list[Tensor]) -> None:
        for own, tensor in zip(self._inputs, tensors, strict=True):
            own.copy_(tensor.detach() if tensor.requires_grad else tensor)

    def bind(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], tensors: list[Tensor]
    ) -> functools.partial[Any]:
        """Returns the call, with its tensors copied to the same addresses each time."""
        with failing_as_not_capturable("copying its arguments"):
            self._inputs = self._inputs or list(map(torch.empty_like, tensors))
            self.take(tensors)
        own = iter(self._inputs)
        return functools.partial(function, *_replace_tensors(arguments, lambda _: next(own)))

    def watch(
        self, watch: Watch, call: functools.partial[Any], conditions: Callable[[], Conditions]
    ) -> tuple[Any, str | None]:
        """Makes the call eagerly. Returns its result, and any reason why it cannot be a graph."""
        with watch.undone_if_failing():
            returned = recording.Returned(watch.observe(call)).cloned()
            before, self.conditions = self.conditions, conditions()
            earlier, self.footprint = self.footprint, Footprint(watch, call.func)
            changed = self.conditions.change_from(before) or (earlier and earlier.values.changed())
        self._watches.append(watch)
        cause = watch.cause or watch.change_from(self._watches[0])
        if changed and not cause:
            cause = f"each call sets {named(changed)} anew, which no replay would"
        return returned, cause

    def capture(self, call: Callable[[], Any], pool: object, device: torch.device) -> None:
        """Captures the call. The first time, it also compares a replay with an eager call."""
        assert self.footprint
        leaving = functools.partial(self.footprint.leaving, call)
        with failing_as_not_capturable("its capture"), cuda.on_side_stream(device):
            if self.compared:
                self.recording = recording.record(leaving, pool, device)
                return

            def first_replay() -> list[Tensor]:
                self.recording = recording.record(leaving, pool, device)
                return self.recording.replay_without_host()

            self._watches, comparison = [], Comparison(self.footprint.written, device)
            expected = comparison.eager_outcome(call)
            if not comparison.agree(comparison.outcome(first_replay), expected):
                raise NotCapturable("its first replay differs from an eager call")
        self.compared = True

    def compare_again(
        self, call: Callable[[], Any], release_pool: Callable[[], None], device: torch.device
    ) -> None:
        """Compares a replay with an eager call, and frees the graph's memory in between."""
        assert self.footprint
        assert self.recording
        with failing_as_not_capturable("comparing it again"), cuda.on_side_stream(device):
            comparison = Comparison(self.footprint.written, device)
            found = comparison.outcome(self.recording.replay_without_host)
            release_pool()
            if not comparison.agree(found, comparison.eager_outcome(call)):
                raise NotCapturable(
                    "its replay has come to differ from an eager call, so earlier replays have "
                    "missed a change in something that it reads"
                )


def split(arguments: tuple[Any, ...]) -> tuple[object, list[Tensor]]:
    """Returns the arguments with a placeholder for each tensor, and the list of those tensors."""
    tensors: list[Tensor] = []

    def number(tensor: Tensor) -> object:
        tensors.append(tensor)
        return Tensor, len(tensors)

    return _replace_tensors(arguments, number), tensors


def _replace_tensors(tree: Any, replace: Callable[[Tensor], object]) -> Any:
    """Maps `replace` over the tensors in nested dicts, lists and tuples.

    This runs before each replay, where torch's pytree would be too slow.
    """
    kind = type(tree)
    if kind is dict:
        return {key: _replace_tensors(item, replace) for key, item in tree.items()}
    if kind is list or kind is tuple:
        return kind([_replace_tensors(item, replace) for item in tree])
    return replace(tree) if issubclass(kind, Tensor) else tree
