"""Captures a function, compares its first replay with an eager call, and replays it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn import _torch_private
from fastrnn._rl.graphs import cuda, host
from fastrnn._rl.graphs.host import NotCapturable
from fastrnn._rl.graphs.snapshot import Snapshot, to_host

# Of what a call changes in a tensor. Some of torch's kernels sum in no fixed order, and Adam makes
# much of a small gradient's last bits; a faulty replay is wrong in the first.
_TOLERANCE = 1e-2
_ROUNDING = 1e-6


class Results:
    """What a function returned, in tensors that its next call overwrites."""

    def __init__(self, returned: Any) -> None:
        self._leaves, self._structure = _torch_private.pytree.tree_flatten(returned)
        self._detached = {id(leaf): leaf.detach() for leaf in tensors_in(self._leaves)}
        self.tensors = list(self._detached.values())

    def cloned(self) -> Any:
        clones = {key: tensor.clone() for key, tensor in self._detached.items()}
        leaves = [clones.get(id(leaf), leaf) for leaf in self._leaves]
        return _torch_private.pytree.tree_unflatten(leaves, self._structure)


class Recording(NamedTuple):
    pool: object
    graphs: list[Any]
    between: list[host.Action]
    results: Results

    def replay(self) -> Any:
        self.graphs[0].replay()
        for action, graph in zip(self.between, self.graphs[1:], strict=True):
            action()
            graph.replay()
        return self.results.cloned()


def record(call: Callable[[], Any], pool: object, device: torch.device) -> Recording:
    """Runs the call's Python, and none of its work on the device."""
    between: list[host.Action] = []

    def cut(action: host.Action) -> None:
        between.append(action)
        capturing.cut()

    with cuda.Capture(pool, device) as capturing, host.handled_by(cut):
        returned = call()
    return Recording(pool, capturing.graphs, between, Results(returned))


def compare(
    record: Callable[[], Recording],
    call: Callable[[], Any],
    written: list[Tensor],
    device: torch.device,
) -> Recording:
    """Gives the recording if its replay does what `call` does, and undoes both.

    Nothing runs on the host in between, so each process of a group may do this when it likes.
    """
    before = Snapshot(device, written)
    try:
        with host.handled_by(lambda action: None), cuda.forbidding_sync():
            results = Results(call()).tensors
        expected = [to_host(tensor) for tensor in written + results]
        before.restore()
        recording = record()
        for graph in recording.graphs:
            graph.replay()
        found = written + recording.results.tensors
        starts = before.values() + [torch.zeros(())] * len(results)
        if len(found) != len(expected) or not all(map(_agree, found, expected, starts)):
            raise NotCapturable("its first replay differs from an eager call")
    finally:
        before.restore()
    return recording


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _torch_private.pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _agree(found: Tensor, expected: Tensor, start: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    a, b, start = (t.double().nan_to_num(0, 0, 0) for t in (to_host(found), expected, start))
    return bool((a - b).norm() <= _TOLERANCE * (b - start).norm() + _ROUNDING * b.norm())
