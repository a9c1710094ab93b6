"""Stores a ring of transitions, and gathers the windows that are drawn from it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrnn._rl.finals import FinalObservations
from fastrnn._rl.replay import Replay, States, Window
from fastrnn._torch_private import writes_to
from fastrnn.skrl._agents.common import nonfinite
from fastrnn.skrl._agents.common.memory import Memory, gather
from fastrnn.skrl._agents.off_policy import checks
from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.hooks import Observed
from fastrnn.skrl._models import calls


class ReplayMemory(Memory):
    """Keeps the agent's steps in skrl's memory. Steps that other code adds are demonstrations."""

    def __init__(self, agent: Any, window: Window, roles: tuple[str, ...]) -> None:
        """`roles` name the models whose states are kept where a window starts."""
        super().__init__(agent)
        self._window, self._models, self._roles = window, agent.models, roles
        self.replay: Replay | None = None
        self.finals: FinalObservations | None = None
        self._last: tuple[int, Tensor, int] | None = (
            None  # the agent's last step; see `_was_lapped`
        )

    def _was_lapped(self) -> bool:
        """Tells whether a demonstration has gone all round the ring, which no index shows."""
        if self._last is None:
            return False
        (index, observations, writes), name = self._last, api.OBSERVATIONS
        if writes == writes_to(table := self.storage.tensors[name]):
            return False
        return not table[index].equal(self.packed({name: observations})[name].to(table))

    def catch_up(self, final_states: Callable[[Tensor, States], States]) -> Replay:
        """Adds any new demonstration to the replay, and returns the replay."""
        storage, replay, index = self.storage, self.replay, self.storage.memory_index
        if replay is None or (not storage.filled and index < replay.written):  # it has been reset
            zeros = {r: calls.zero_states(self._models[r], self.num_envs) for r in self._roles}
            self._last = None
            replay = self.replay = Replay(
                self.size, self.num_envs, self._window, zeros, self.device
            )
        added = (index - replay.written) % self.size
        if storage.filled and (replay.written + added < self.size or self._was_lapped()):
            added += self.size
        if added or storage.env_index:
            newest = torch.arange(index - min(added, self.size), index, device=self.device)
            checks.check_demonstration(storage, newest)
            terminated, truncated = storage.tensors["terminated"], storage.tensors["truncated"]
            truncated[index - 1].fill_(True)
            self.forget[newest] = terminated[newest] | truncated[newest]
            if self.finals:
                self.finals.present[newest] = False
            self._last = None
            replay.add_demonstration(added, lambda sample: final_states(*sample))
        return replay

    def add(self, sample: dict[str, Tensor], finals: Observed | None = None) -> int:
        assert self.replay is not None
        index, name = super().add(sample), api.OBSERVATIONS
        self._last = index, sample[name], writes_to(self.storage.tensors[name])
        self.replay.add_step()
        if finals:
            self.finals = self.finals or FinalObservations(self.observed())
            finals, faults = nonfinite.zeroed(finals)
            unused = faults.any(1, keepdim=True).logical_or(sample["terminated"])
            self.finals.add(index, self.packed(finals), sample["truncated"].logical_and(~unused))
        elif self.finals:
            self.finals.present[index].fill_(False)
        return index

    def windows(self, positions: Tensor, spare: int | None = None) -> dict[str, Tensor]:
        """Gathers the transitions at `positions`, each as `[windows, steps, ...]`.

        With `spare` more steps, final observations are spliced in, and "trained" tells them apart.
        """
        tables = self.observed() | {"forget": self.forget}
        for name in ("actions", "rewards", "terminated", "truncated"):
            tables[name] = self.storage.tensors[name]
        if self.finals and spare is not None:
            positions, *masks = self.finals.splice(positions, self._window.burn_in, spare)
        flat = positions.flatten()
        found = {name: gather(table, flat) for name, table in tables.items()}
        if self.finals and spare is not None:
            is_final, has_final, found["trained"] = (mask.view(-1, 1) for mask in masks)
            for name in ("forget", "truncated"):  # the episode now ends a step later
                found[name] = torch.where(has_final, is_final, found[name])
            for name, table in self.finals.tables.items():
                found[name] = torch.where(is_final, gather(table, flat), found[name])
        return {name: x.unflatten(0, positions.shape) for name, x in self.unpacked(found).items()}

    def tensors(self) -> list[Tensor]:
        parts = [part for part in (self.replay, self.finals) if part is not None]
        return super().tensors() + [tensor for part in parts for tensor in part.tensors()]
