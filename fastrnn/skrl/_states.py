"""The recurrent states of an agent's models, as they live through their episodes."""

from typing import Any

import torch
from torch import Tensor

from fastrnn.skrl._compat import Inputs
from fastrnn.skrl._mixin import check_states_advanced


class States:
    """One list of `[layers, rows, H]` for each model. Roles that share a model share its list."""

    def __init__(self, models: dict[str, Any], live: dict[str, list[Tensor]]) -> None:
        """`live` is skrl's `_rnn_initial_states`, which Isaac Lab's exporter reads and sets."""
        self.live = live
        self.models = {role: model for role, model in models.items() if model is not None}
        self.owner = {
            role: next(first for first in self.models if self.models[first] is model)
            for role, model in self.models.items()
        }
        self.owners = [role for role, owner in self.owner.items() if role == owner and live[role]]

    def sequence_length(self) -> int:
        specifications = {
            role: self.models[role].get_specification()["rnn"] for role in self.owners
        }
        lengths = {role: rnn.get("sequence_length", 1) for role, rnn in specifications.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"expected one sequence_length for all models, found {lengths}")
        return int(next(iter(lengths.values()), 1))

    def rows(self) -> int | None:
        return self.live[self.owners[0]][0].shape[1] if self.owners else None

    def restart(self, rows: int) -> None:
        for role in self.owners:
            self._set(role, [s.new_zeros(s.shape[0], rows, s.shape[2]) for s in self.live[role]])

    def reset(self, done: Tensor) -> None:
        """Never in place: the caller of `act` holds these, and they may be inference tensors."""
        for role in self.owners:
            self._set(role, [torch.where(done.view(1, -1, 1), 0, s) for s in self.live[role]])

    def inputs(self, role: str) -> Inputs:
        return {"rnn": list(self.live[role])} if self.live[role] else {}

    def advance(self, outputs: dict[str, dict[str, Any]]) -> None:
        """Takes the new states from the outputs of the roles that have just acted."""
        for owner in self.owners:
            roles = [role for role in outputs if self.owner[role] == owner]
            if not roles:
                continue
            before = after = self.live[owner]
            returned = [outputs[role]["rnn"] for role in roles if outputs[role].get("rnn")]
            if not returned or any(len(states) != len(before) for states in returned):
                raise ValueError(
                    f"expected the {owner} model to return its {len(before)} new state(s) in "
                    f"outputs['rnn'], found {[len(states) for states in returned] or 'none'}: "
                    "`compute` must return the outputs of `recur`"
                )
            # In a shared model, each role may advance layers of its own.
            for states in returned:
                after = [
                    b if a is old else a for old, a, b in zip(before, after, states, strict=True)
                ]
            if len(outputs) == len(self.models):
                check_states_advanced(self.models[owner], before, after)
            self._set(
                owner, [a.detach().to(old.dtype) for old, a in zip(before, after, strict=True)]
            )

    def to_store(self) -> dict[str, Tensor]:
        """The current states, under their names in skrl's memory."""
        return {
            f"rnn_{role}_{i}": state.transpose(0, 1)
            for role in self.owners
            for i, state in enumerate(self.live[role])
        }

    def stored_inputs(self, memory: Any, index: Tensor, flags: Inputs) -> dict[str, Inputs]:
        """For each role, what a recurrent model needs to replay the transitions at `index`."""
        inputs: dict[str, Inputs] = {}
        for role in self.owners:
            stored = [memory.tensors_view[f"rnn_{role}_{i}"] for i in range(len(self.live[role]))]
            inputs[role] = {
                "rnn": [s.index_select(0, index).transpose(0, 1) for s in stored],
                **flags,
            }
        return {role: inputs.get(owner, {}) for role, owner in self.owner.items()}

    def _set(self, owner: str, states: list[Tensor]) -> None:
        self.live.update({role: states for role in self.owner if self.owner[role] == owner})
