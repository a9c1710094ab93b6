"""Runs an agent's functions as CUDA graphs where that is shown to be safe, and eagerly elsewhere.

A function has one life for each shape of its arguments. Every call in it is a real step:

    call 1      eager: lazy layers, optimiser state and kernels come into being
    calls 2, 3  eager and watched: they must read nothing back, and issue the very same ops
    call 4      captured, compared with eager in a trial that is then undone, and replayed
    later       replayed, until something that the graph holds fixed changes
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fastrnn.skrl._graphs import cuda, recording
from fastrnn.skrl._graphs.conditions import Conditions
from fastrnn.skrl._graphs.host import Obstacle, on_host
from fastrnn.skrl._graphs.watch import Watch

__all__ = ["CudaGraph", "Graphs", "on_host"]

CudaGraph = Literal["auto"] | bool
Returned = TypeVar("Returned")

_WATCHED_CALLS = 2
_CALLS_TO_PAY = 50  # an estimate of what watching, a trial and a capture cost, in eager calls
_MOST_LIVES = 8  # each graph keeps its memory. An agent needs five at most, for one number of rows


class Graphs:
    def __init__(self, mode: CudaGraph, device: torch.device) -> None:
        if mode is True and not cuda.serves(device):
            raise RuntimeError(
                f"expected a CUDA device for CUDA graphs, found {device}: use cuda_graph='auto'"
            )
        self._mode, self._device = mode, device
        self._lives: dict[tuple[Any, ...], _Life] = {}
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
        `conditions`, starts a new life.
        """
        if not self._mode or name in self._refused or not cuda.serves(self._device):
            return function(*arguments)
        leaves, structure = pytree.tree_flatten(arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        fixed = [structure, *(leaf for leaf in leaves if not isinstance(leaf, Tensor))]
        key = name, *((tensor.shape, tensor.dtype) for tensor in tensors)

        # What is made here outlives a caller's inference mode, the generator's state included.
        with torch.inference_mode(False), torch.no_grad():
            life, now = self._lives.pop(key, None), conditions()
            if life is None or (life.fixed, life.conditions) != (fixed, now):
                patience = life.heirs_patience() if life else 1
                life = _Life(self._device, function, arguments, fixed, now, patience)
            self._lives[key] = life
            if len(self._lives) > _MOST_LIVES:
                del self._lives[next(iter(self._lives))]
            _copy(life.inputs, tensors)
            returned = _cloned(life.call(conditions))
        if life.obstacle:
            self._refuse(name, life.obstacle)
        return cast(Returned, returned)

    def _refuse(self, name: str, cause: str) -> None:
        self._lives = {key: life for key, life in self._lives.items() if key[0] != name}
        message = f"{name} cannot be a CUDA graph: {cause}"
        if self._mode is True:
            raise RuntimeError(f"{message}. With cuda_graph='auto' it would run eagerly")
        if cause not in self._refused.values():
            warnings.warn(f"{message}. It runs eagerly; cuda_graph=False says so", stacklevel=2)
        self._refused[name] = cause


class _Life:
    def __init__(
        self,
        device: torch.device,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        fixed: list[Any],
        conditions: Conditions,
        patience: int,
    ) -> None:
        own = pytree.tree_map_only(Tensor, torch.empty_like, arguments)
        self.inputs = [leaf for leaf in pytree.tree_leaves(own) if isinstance(leaf, Tensor)]
        self.fixed, self.conditions = fixed, conditions
        self.obstacle: str | None = None
        self._device, self._eager = device, functools.partial(function, *own)
        self.calls, self.patience = 0, patience  # the second: calls before it is watched
        self._watches: list[Watch] = []
        self._recording: recording.Recording | None = None

    def heirs_patience(self) -> int:
        """It doubles while captures do not pay, as when a setting is annealed at each update."""
        if self.calls >= self.patience + _CALLS_TO_PAY:
            return 1
        return 2 * self.patience if self.calls > self.patience else self.patience

    def call(self, conditions: Callable[[], Conditions]) -> Any:
        if len(self._watches) == _WATCHED_CALLS:
            try:
                written = self._watches[-1].written
                self._recording = recording.capture(self._eager, written, self._device)
            except Obstacle as obstacle:
                self.obstacle = str(obstacle)
                return self._eager()
            finally:
                self._watches.clear()
        if self._recording:
            self.calls += 1
            return self._recording.replay()

        before = self.conditions
        with cuda.aside(self._device):
            watch = Watch(self._device) if self.calls >= self.patience else None
            returned = watch.run(self._eager) if watch else self._eager()
        self.calls, self.conditions = self.calls + 1, conditions()
        if watch:
            self._watches.append(watch)
            self.obstacle = (
                watch.obstacle
                or self.conditions.change_from(before)
                or watch.change_from(self._watches[0])
            )
        return returned


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)  # one launch, if they are alike


def _cloned(tree: Any) -> Any:
    """The next replay overwrites a graph's own results."""
    sources = {id(leaf): leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)}
    clones = {key: torch.empty_like(source) for key, source in sources.items()}
    _copy(list(clones.values()), list(sources.values()))
    return pytree.tree_map_only(Tensor, lambda tensor: clones[id(tensor)], tree)
