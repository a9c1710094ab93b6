"""Reads whole rows from rsl_rl's storage, and defines a storage that keeps fewer states."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastrnn._rl.adapters import replaced
from fastrnn.rsl_rl import _versions
from fastrnn.rsl_rl._loss import Minibatch
from fastrnn.rsl_rl._memory import Memory, State, parts, told
from fastrnn.rsl_rl._versions import SAVED_STATES, RolloutStorage


class LeanStorage(RolloutStorage):
    """Saves only the states of a rollout's first step, since later episodes start from zeros.

    It turns back into rsl_rl's storage if an episode starts from another state, or if someone asks
    for padded episodes.
    """

    def _save_hidden_states(self, hidden_states: tuple[State | None, ...] | None) -> None:
        roles = zip(SAVED_STATES, hidden_states or (), strict=False)
        states = {name: parts(state) for name, state in roles if state is not None}
        for name, state in states.items():
            if getattr(self, name) is None:
                setattr(self, name, [torch.zeros(1, *s.shape, device=self.device) for s in state])
            if self.step == 0:
                for saved, part in zip(getattr(self, name), state, strict=True):
                    saved[0].copy_(part)
        if self.step and len(ended := self.dones[self.step - 1].nonzero()[:, 0]):
            starts = [part[:, ended].flatten() for state in states.values() for part in state]
            if starts and torch.cat(starts).any():
                self._turn_back()
                self._save_hidden_states(hidden_states)

    def recurrent_mini_batch_generator(self, *args: Any, **kwargs: Any) -> Any:
        self._turn_back()
        return self.recurrent_mini_batch_generator(*args, **kwargs)

    def _turn_back(self) -> None:
        later = len(self.dones) - 1
        _map_states(self, lambda s: torch.cat([s, torch.zeros_like(s).expand(later, *s.shape[1:])]))
        self.__class__ = RolloutStorage


def has_rows(storage: Any) -> bool:
    """Tells whether whole rows can be read from the storage.

    It must be rsl_rl's own or ours, hold states, and have every later episode start from zeros.
    """
    if type(storage) not in (RolloutStorage, LeanStorage):
        return False
    if "recurrent_mini_batch_generator" in vars(storage):
        return False
    saved = [part for name in SAVED_STATES for part in getattr(storage, name) or ()]
    if not saved or isinstance(storage, LeanStorage):
        return bool(saved)
    step, row, _ = storage.dones[:-1].nonzero().T
    return not any(part[step + 1, :, row].any() for part in saved)


def minibatches(
    storage: Any,
    tell: Callable[[Tensor], None],
    masked: bool,
    num_mini_batches: int,
    num_epochs: int = 8,
) -> Iterator[Any]:
    """Yields rsl_rl's minibatches as whole rows, and passes each one's `done` to `tell`."""
    for rows in slices(storage.num_envs, num_mini_batches) * num_epochs:
        tell(done := storage.dones[:, rows])
        states = tuple(_first_state(getattr(storage, name), rows) for name in SAVED_STATES)
        yield _versions.minibatch(storage, rows, states, masks(done) if masked else None)


@contextlib.contextmanager
def giving_rows(storage: Any, memories: list[Memory], masked: bool) -> Iterator[None]:
    """Makes the storage give whole rows to rsl_rl's update, within the block."""
    # A user's model may write to its input. The copy protects the rollout, as padding would.
    source = map_steps(storage, torch.clone) if masked else storage
    with told(memories) as tell:
        rows = functools.partial(minibatches, source, tell, masked)
        with replaced(storage, recurrent_mini_batch_generator=rows):
            yield


def slices(total: int, count: int) -> list[slice]:
    """Returns the rows of each of `count` minibatches."""
    if not 1 <= count <= total:
        raise ValueError(
            f"expected num_mini_batches from 1 to the {total} environments, found {count}"
        )
    if _versions.DROPS_SPARE_ROWS:
        total -= total % count
    return [slice(i * total // count, (i + 1) * total // count) for i in range(count)]


def masks(done: Tensor) -> Tensor:
    """Returns masks that mark no step as padding. Indexing by them waits for the device."""
    return torch.ones_like(done[..., 0], dtype=torch.bool)


def rollout(storage: Any) -> Minibatch:
    """Returns all rows as views of the storage. Each state is a list of its parts."""
    states = tuple([part[0] for part in getattr(storage, name) or ()] for name in SAVED_STATES)
    return Minibatch._make([*(getattr(storage, name) for name in Minibatch._fields[:-1]), states])


def tensors_of(whole: Minibatch) -> list[Tensor]:
    seen, *steps, distribution, states = whole
    return [*seen.values(True, True), *steps, *distribution, *itertools.chain(*states)]


def select(whole: Minibatch, rows: Tensor) -> Minibatch:
    """Copies the rows whose indices are in `rows`. One graph thus serves every minibatch."""
    seen, *steps, distribution, states = whole

    def take(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple(tensor.index_select(1, rows) for tensor in tensors)

    groups = dict(zip(seen.keys(True, True), take(seen.values(True, True)), strict=True))
    seen = type(seen)(groups, [len(whole.dones), len(rows)], seen.device, non_blocking=False)
    first = tuple(state[0] if len(state) == 1 else state or None for state in map(take, states))
    return Minibatch._make([seen, *take(steps), take(distribution), first])


def _first_state(saved: list[Tensor] | None, rows: slice) -> State | None:
    if saved is None:
        return None
    # Copies, since autograd refuses inference mode's tensors.
    state = tuple(part[0, :, rows].clone(memory_format=torch.contiguous_format) for part in saved)
    return state[0] if len(state) == 1 else state


def example(storage: Any) -> Any:
    """Copies three rows of PPO's storage, and gives each row different episode ends."""
    few = map_steps(storage, lambda x: x[:, :3].clone())
    _map_states(few, lambda saved: saved[:1, :, :3].clone())
    few.__class__ = LeanStorage
    few.dones.zero_()
    few.dones[0, 0] = few.dones[len(few.dones) // 2, 0] = few.dones[len(few.dones) // 3, -1] = 1
    return few


def map_steps(storage: Any, function: Callable[[Any], Any]) -> Any:
    """Returns a copy of the storage, with `function` applied to each `[T, B, ...]` array."""

    def mapped(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(mapped, value))
        return function(value) if getattr(value, "shape", ())[:2] == shape else value

    shape, result = storage.dones.shape[:2], copy.copy(storage)
    vars(result).update({name: mapped(value) for name, value in vars(storage).items()})
    result.num_transitions_per_env, result.num_envs = result.dones.shape[:2]
    return result


def _map_states(storage: Any, function: Callable[[Tensor], Tensor]) -> None:
    for name in SAVED_STATES:
        if saved := getattr(storage, name):
            setattr(storage, name, list(map(function, saved)))
