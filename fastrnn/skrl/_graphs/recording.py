"""Captures a function, and compares its first replay with an eager call."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fastrnn.skrl._graphs import cuda, host
from fastrnn.skrl._graphs.host import Obstacle

# Of what a call changes in a tensor. Some of torch's kernels sum in no fixed order, and Adam makes
# much of a small gradient's last bits; a faulty replay is wrong in the first.
_TOLERANCE = 1e-2
_ROUNDING = 1e-6


class Recording(NamedTuple):
    graphs: list[Any]
    between: list[host.Action]
    returned: Any

    def replay(self) -> Any:
        self.graphs[0].replay()
        for action, graph in zip(self.between, self.graphs[1:], strict=True):
            action()
            graph.replay()
        return self.returned


def capture(function: Callable[[], Any], written: list[Tensor], device: torch.device) -> Recording:
    """Leaves `written` and the random state as they were, and raises `Obstacle` if it fails.

    Nothing runs on the host in between, so each process of a group may do this when it likes.
    """
    written = list({(t.data_ptr(), t.shape, t.stride()): t for t in written}.values())
    before = [tensor.clone() for tensor in written]

    def outcome(returned: Any) -> list[Tensor]:
        results = [leaf for leaf in pytree.tree_leaves(returned) if isinstance(leaf, Tensor)]
        return [tensor.detach().double().nan_to_num(0, 0, 0) for tensor in written + results]

    with cuda.aside(device):
        with _undone(written, before, device), host.handled_by(lambda action: None):
            with cuda.never_waiting():
                returned = function()
            expected = outcome(returned)
        with _undone(written, before, device):
            recording = _record(function, device)
            for graph in recording.graphs:
                graph.replay()
            found = outcome(recording.returned)

        starts = [t.double().nan_to_num(0, 0, 0) for t in before] + [0] * (len(found) - len(before))
        if [t.shape for t in found] != [t.shape for t in expected] or any(
            (a - b).norm() > _TOLERANCE * (b - start).norm() + _ROUNDING * b.norm()
            for a, b, start in zip(found, expected, starts, strict=True)
        ):
            raise Obstacle("its first replay differs from an eager call")
    return recording


def _record(function: Callable[[], Any], device: torch.device) -> Recording:
    between: list[host.Action] = []

    def cut(action: host.Action) -> None:
        between.append(action)
        capturing.cut()

    try:
        with cuda.Capture(device) as capturing, host.handled_by(cut):
            returned = function()
    except Exception as error:  # an eager call has just passed, so the capture is the cause
        raise Obstacle(f"its capture failed with {type(error).__name__}: {error}") from error
    return Recording(capturing.graphs, between, returned)


@contextlib.contextmanager
def _undone(tensors: list[Tensor], before: list[Tensor], device: torch.device) -> Iterator[None]:
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for tensor, values in zip(tensors, before, strict=True):
            tensor.copy_(values)
