"""Runs rl_games' own `calc_gradients` as a CUDA graph, for an agent or a central value."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastrnn import _torch_private
from fastrnn._rl import updates
from fastrnn._rl.adapters import replaced, uncompiled
from fastrnn._rl.graphs import CudaGraph, on_host
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn.rl_games._normalizers import Normalizers

# The step uses these names as keys of its batch, so `UserCode` would also follow the trainer's
# attributes of the same names. Those change with each rollout, and would force a new capture.
_OF_THE_ROLLOUT = "obs", "dones", "rnn_states", "states"


class Step:
    """One graphed gradient step. In every method, `owner` is the agent or the central value."""

    def __init__(self, name: str, mode: CudaGraph, device: torch.device) -> None:
        self.steps = updates.Steps(name, mode, device)
        self._device, self._normalizers = device, Normalizers()
        self._mark = torch.empty(0, device=device)
        self._prepared: dict[bool, Callable[..., Any]] | None = None
        self._hidden: dict[str, Any] = {}

    @contextlib.contextmanager
    def update(self, is_stock: bool) -> Iterator[None]:
        """Wraps an update.

        `is_stock` says that no user's code runs between its steps, so the step is prepared only
        once.
        """
        self._prepared = {} if is_stock else None
        try:
            yield
        finally:
            self._prepared = None

    @property
    def is_under_way(self) -> bool:
        """Whether rl_games' own loop has already taken a step in this update."""
        return bool(self._prepared)

    def serves(self, owner: Any) -> bool:
        """Tells whether a graph can step the owner's optimizer, and reports the cause if not."""
        objection = None if self.is_under_way else updates.objection_to(owner.optimizer)
        if objection:
            self.steps.refuse(objection)
        return not objection

    def __call__(
        self, owner: Any, function: Callable[..., Any], *arguments: Any, **attributes: Any
    ) -> Any:
        """Calls `function` with `attributes` set on the owner. Pass the same function each time."""
        model = uncompiled(owner.model)
        # Up to 1.6.1 the statistics move in the first epoch alone, which takes a second graph.
        moves = moves_statistics(model)
        prepared = {} if self._prepared is None else self._prepared
        if moves not in prepared:
            prepared.clear()
            prepared[moves] = self._prepare(owner, model, function, moves)
        own, mixed = vars(owner), torch.is_autocast_enabled()
        self._hidden = {name: own[name] for name in _OF_THE_ROLLOUT if name in own}
        with replaced(owner, **dict.fromkeys(self._hidden), **attributes):
            return prepared[moves](arguments, mixed, None if moves else self._mark)

    def _prepare(
        self, owner: Any, model: Any, function: Callable[..., Any], moves: bool
    ) -> Callable[..., Any]:
        optimizer, is_graphed = owner.optimizer, self.steps.is_graphed
        if is_graphed:
            self._normalizers.prepare(model)

        def conditions() -> Conditions:
            held = Conditions()
            held.add_modules([model])
            return held

        def step(arguments: tuple[Any, ...], mixed: bool, mark: Tensor | None) -> Any:
            with contextlib.ExitStack() as stack:
                twin = self.steps.fused.twin()
                stack.enter_context(replaced(owner, optimizer=twin, **self._hidden))
                if is_graphed:
                    stack.enter_context(self._for_a_graph(owner, model))
                return function(*arguments)

        return self.steps.prepare(step, optimizer, conditions)

    @contextlib.contextmanager
    def _for_a_graph(self, owner: Any, model: Any) -> Iterator[None]:
        reduce = functools.partial(_all_reduce_on_host, torch.distributed.all_reduce)
        cuts = {"all_reduce": reduce} if owner.multi_gpu else {}
        try:
            with (
                replaced(owner, model=model),  # a graph gains as much as compiling
                replaced(torch.distributed, **cuts),
                _distributions_unchecked(),
                self._normalizers.in_place(model),
            ):
                yield
        except BaseException:  # a step that is cut short leaves the scaler ready for the next
            if (scaler := getattr(owner, "scaler", None)) and scaler.is_enabled():
                _torch_private.unfinished_steps_of(scaler).clear()
            raise
        finally:  # the caller's autocast may span several calls, whose weights differ
            torch.clear_autocast_cache()


def moves_statistics(model: Any) -> bool:
    return bool(getattr(model, "running_mean_std", model).training)


@contextlib.contextmanager
def _distributions_unchecked() -> Iterator[None]:
    """Turns off the argument checks of torch's distributions, which read from the device.

    The checks stay on during the rollout, so a policy that is not finite is still caught.
    """
    kind = torch.distributions.Distribution
    checks = getattr(kind, "_validate_args", True)
    kind.set_default_validate_args(False)
    try:
        yield
    finally:
        kind.set_default_validate_args(checks)


def _all_reduce_on_host(all_reduce: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("async_op"):
        return all_reduce(*args, **kwargs)
    return on_host(lambda: all_reduce(*args, **kwargs))
