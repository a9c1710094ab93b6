"""Captures a function, and replays it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn import _torch_private
from fastrnn._rl.graphs import cuda, host


class Returned:
    """Holds a function's result, whose tensors the next replay overwrites."""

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
    returned: Returned
    leave_again: Callable[[], None]

    def replay(self) -> Any:
        self.graphs[0].replay()
        for action, graph in zip(self.between, self.graphs[1:], strict=True):
            action()
            graph.replay()
        self.leave_again()
        return self.returned.cloned()

    def replay_without_host(self) -> list[Tensor]:
        for graph in self.graphs:
            graph.replay()
        return self.returned.tensors


def record(
    call: Callable[[], tuple[Any, Callable[[], None]]], pool: object, device: torch.device
) -> Recording:
    """Captures `call`: its Python runs, but its work on the device does not.

    `call` returns what `Footprint.leaving` does.
    """
    between: list[host.Action] = []

    def cut(action: host.Action) -> None:
        between.append(action)
        capturing.cut()

    with cuda.Capture(pool, device) as capturing, host.handled_by(cut):
        returned, leave_again = call()
    return Recording(pool, capturing.graphs, between, Returned(returned), leave_again)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _torch_private.pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
