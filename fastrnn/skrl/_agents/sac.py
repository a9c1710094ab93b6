"""`SAC_RNN`: stores each network's own state where a window starts."""

import functools
from typing import Any

import torch
from skrl.agents.torch import sac
from torch import Tensor

from fastrnn._rl.graphs import CudaGraph
from fastrnn._rl.replay import Replay
from fastrnn.skrl._agents import checks, sac_update
from fastrnn.skrl._agents import settings as _settings
from fastrnn.skrl._agents.base import RecurrentAgent
from fastrnn.skrl._agents.sac_update import CRITICS, TARGETS
from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.hooks import Outcome
from fastrnn.skrl._models import calls, sequences


class SAC_RNN(RecurrentAgent, sac.SAC_RNN):
    """skrl's `SAC_RNN`, with the same arguments, configuration and checkpoints, and these mended:

    - Each network starts a window from its own stored state, and a target from its critic's.
    - A step's successor is the next step of the same pass, so it has the right state and mask.
    - Windows never cross the ring's write position, and training waits until there is one.

    Args:
        time_limit_bootstrap: whether a truncated step adds the discounted value of that same step,
            or ends the return. By default as skrl behaves: True on 2.x, and False on 1.4.
    """

    _ACTING = ("policy",)
    _OPTIMIZERS = ("policy_optimizer", "critic_optimizer", "entropy_optimizer")
    _replay: Replay | None = None

    def __init__(
        self,
        *args: Any,
        time_limit_bootstrap: bool = api.SAC_BOOTSTRAPS_AT_TIME_LIMITS,
        cuda_graph: CudaGraph = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, cuda_graph=cuda_graph, **kwargs)
        self._time_limit_bootstrap = time_limit_bootstrap

    def _start(self) -> None:
        super()._start()
        checks.check(self)

    def _obstacle_to_training(self, rows: int) -> str | None:
        parts = {role: self.models.get(role) for role in (*CRITICS, *TARGETS)}
        if missing := [name for name, p in (parts | {"memory": self.memory}).items() if p is None]:
            return f"expected critics, targets and a memory to train with, found no {missing}"
        if self.memory.num_envs != rows or self.memory.memory_size < 2 * self._length:
            return (
                f"expected a memory with num_envs={rows} and a memory_size of two sequences, "
                f"{2 * self._length}, or more; found num_envs={self.memory.num_envs} and "
                f"memory_size={self.memory.memory_size}"
            )
        if self._replay is None and len(self.memory):
            return (
                f"expected an empty memory, found {len(self.memory)} transitions that this agent "
                "has no states for: give it another, or call memory.reset()"
            )
        return None

    @torch.no_grad()
    def _before_storing(self, sample: dict[str, Tensor], outcome: Outcome) -> None:
        if self._replay is None or not len(self.memory):
            roles, rows = ("policy", *CRITICS), self.memory.num_envs
            states = {role: calls.zero_states(self.models[role], rows) for role in roles}
            self._replay = Replay(self.memory, self._length, states)
        replay = self._replay
        if replay.recorded % self._length == 0:
            replay.keep_start("policy", [sample[name] for name in self._started().to_store()])
            if replay.recorded and any(map(replay.has_states, CRITICS)):
                self._advance_critics(replay)
        replay.recorded += 1

    def _advance_critics(self, replay: Replay) -> None:
        """A window at a time: that is one call for L steps, and all that hand-written ones take."""
        conditions = functools.partial(self._training_conditions, *CRITICS)
        finals = self._graphs.run(
            "advancing the critics", conditions, self._final_states, replay, replay.just_finished()
        )
        for role, states in finals.items():
            replay.keep_start(role, [state.transpose(0, 1) for state in states])

    def _final_states(self, replay: Replay, windows: Tensor) -> dict[str, list[Tensor]]:
        positions, states = replay.windows(windows, self._length)
        inputs, finals = sac_update.gather(self, positions, train=False), {}
        inputs |= calls.flags(inputs["terminated"], inputs["truncated"])
        for role in filter(replay.has_states, CRITICS):
            with calls.in_training(self.models[role]) as critic, self._autocast():
                done = sequences.run(critic, role, inputs, states[role], self._length, final=True)
            finals[role] = done.states
        return finals

    def _update_weights(self) -> None:
        settings = _settings.read(_settings.SacSettings, self.cfg)
        if self._replay is not None and self._replay.available():
            sac_update.update(self, settings, self._replay)
