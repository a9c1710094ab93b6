"""The recurrent states of an agent's models, as they live through their episodes."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrnn.skrl._compat.hooks import Inputs
from fastrnn.skrl._models import calls
from fastrnn.skrl._models.recurrent import RecurrentMixin, StartStates, check_states_advanced


class States:
    """One list of `[layers, rows, H]` for each model. Roles that share a model share its list."""

    def __init__(self, models: dict[str, Any], rows: int) -> None:
        """`rows` holds until the first step, unless a model specifies its own."""
        self.models = models
        self.owner = {
            role: next(first for first in models if models[first] is model)
            for role, model in models.items()
        }
        self.live = {role: calls.zero_states(model) for role, model in models.items()}
        self.owners = [r for r, owner in self.owner.items() if r == owner and self.live[r]]
        self._rows = rows

    @property
    def rows(self) -> int:
        return self.live[self.owners[0]][0].shape[1] if self.owners else self._rows

    def own(self) -> dict[str, list[Tensor]]:
        """Each model's states once, under its first role."""
        return {role: self.live[role] for role in self.owners}

    def take(self, own: dict[str, list[Tensor]]) -> None:
        for role, states in own.items():
            self._set(role, states)

    def holding(self, own: dict[str, list[Tensor]]) -> "States":
        """A copy that has other tensors, such as a graph's."""
        other = copy.copy(self)
        other.live = dict(self.live)
        other.take(own)
        return other

    def restart(self, rows: int) -> None:
        self._rows = rows
        for role in self.owners:
            self._set(role, calls.zero_states(self.models[role], rows))

    def reset(self, done: Tensor) -> None:
        """Never in place: the caller of `act` holds these, and they may be inference tensors."""
        for role in self.owners:
            self._set(role, [torch.where(done.view(1, -1, 1), 0, s) for s in self.live[role]])

    def inputs(self, role: str) -> Inputs:
        return {"rnn": list(self.live[role])} if self.live[role] else {}

    def advance(self, outputs: dict[str, Inputs]) -> None:
        """Takes the new states from the outputs of the roles that have just acted."""
        complete = len(outputs) == len(self.models)
        for owner in self.owners:
            if own := [outputs[role] for role in outputs if self.owner[role] == owner]:
                model, before = self.models[owner], self.live[owner]
                after = new_states(model, owner, before, own, self.rows, complete)
                self._set(owner, [state.float() for state in after])

    def to_store(self) -> dict[str, Tensor]:
        """The current states as `[rows, layers, H]`, under their names in skrl's memory."""
        return {
            f"rnn_{role}_{i}": state.transpose(0, 1)
            for role in self.owners
            for i, state in enumerate(self.live[role])
        }

    def stored_inputs(
        self, stored: Callable[[str, Tensor], Tensor], positions: Tensor, steps: int, flags: Inputs
    ) -> dict[str, Inputs]:
        """For each role, what it needs to replay the sequences of `steps` at `positions`."""
        inputs: dict[str, Inputs] = {}
        for role in self.owners:
            mixin = isinstance(self.models[role], RecurrentMixin)
            where = positions[::steps] if mixin else positions
            names = [f"rnn_{role}_{i}" for i in range(len(self.live[role]))]
            states = [stored(name, where).transpose(0, 1) for name in names]
            inputs[role] = {"rnn": StartStates(states, steps) if mixin else states, **flags}
        return {role: inputs.get(owner, {}) for role, owner in self.owner.items()}

    def _set(self, owner: str, states: list[Tensor]) -> None:
        self.live.update({role: states for role in self.owner if self.owner[role] == owner})


def new_states(
    model: Any,
    role: str,
    before: list[Tensor],
    outputs: list[Inputs],
    rows: int,
    complete: bool = True,
) -> list[Tensor]:
    """From the outputs of a model's calls. If those are `complete`, every state must be new."""
    returned = [each["rnn"] for each in outputs if each.get("rnn")]
    if not returned or any(len(states) != len(before) for states in returned):
        raise ValueError(
            f"expected the {role} model to return its {len(before)} new state(s) in "
            f"outputs['rnn'], found {[len(states) for states in returned] or 'none'}: "
            "`compute` must return the outputs of `recur`, or if written by hand, "
            "{'rnn': [h]} or {'rnn': [h, c]}"
        )
    after = before
    for states in returned:  # in a shared model, each role may advance layers of its own
        after = [b if a is old else a for old, a, b in zip(before, after, states, strict=True)]
    if complete:
        check_states_advanced(model, before, after)
    expected, found = [(len(s), rows, s.shape[2]) for s in before], [tuple(s.shape) for s in after]
    if found != expected:
        raise ValueError(f"expected new states of {expected} from the {role} model, found {found}")
    return after
