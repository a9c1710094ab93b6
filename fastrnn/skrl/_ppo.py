"""`PPO_RNN`: collects rollouts whose stored states replay exactly."""

import warnings
from typing import Any

import torch
from torch import Tensor

from fastrnn.skrl import _compat
from fastrnn.skrl._compat import Seen
from fastrnn.skrl._ppo_update import update
from fastrnn.skrl._states import States
from fastrnn.skrl._windows import Windows


class PPO_RNN(_compat.PpoBase):
    """skrl's `PPO_RNN`, with the same arguments, configuration and checkpoints, and these mended:

    - The state stored with a step is the one that the step started from.
    - Truncation ends an advantage and resets the state, in training as in the rollout.
    - Observation scalers stand still through a rollout and its update, so the first ratio is 1.
    - Minibatches are whole sequences in a new order each epoch, for any `sequence_length`.
    """

    _states: States | None = None

    def reset_states(self, done: Tensor | None = None) -> None:
        """Forgets the rows where `done` is non-zero, or all of them.

        Recording a transition does this by itself; it is for loops that record nothing.
        """
        states = self._started()
        if (rows := states.rows()) is None:
            return
        if done is None:
            done = torch.ones(rows, dtype=torch.bool, device=self.device)
        done = torch.as_tensor(done, device=self.device)
        if done.shape not in ((rows,), (rows, 1)):
            raise ValueError(
                f"expected done of shape {[rows]} or {[rows, 1]}, found {list(done.shape)}"
            )
        done = done.reshape(rows, 1) != 0
        states.reset(done)
        memory = self.memory
        if memory is not None and memory.memory_index and rows == memory.num_envs:
            # A rollout is under way, and its replay has to forget at the same place.
            truncated = memory.get_tensor_by_name("truncated")
            truncated[memory.memory_index - 1] |= done.to(memory.device)

    def _started(self) -> States:
        if self._states is None:
            raise RuntimeError(
                "call agent.init() first, or give the agent to a trainer, which does"
            )
        return self._states

    def _start(self) -> None:
        self._states = States(
            {"policy": self.policy, "value": self.value}, self._rnn_initial_states
        )
        self._sequence_length = self._states.sequence_length()
        self._windows: Windows | None = None
        self._acted: tuple[Seen, dict[str, Tensor]] | None = None
        self._timestep = 0
        if self.memory is not None:
            self.memory.reset()  # skrl has just restarted its count of the rollout

    def _restart(self) -> None:
        """A change between training and evaluation ends every episode."""
        if self._states is not None:
            self._acted = None
            self.reset_states()

    def _before_step(self, timestep: int) -> None:
        if timestep == 0 and self._timestep != 0:
            self._restart()  # a trainer has begun another run, and reset the environment
        self._timestep = timestep

    @torch.no_grad()
    def _act(self, seen: Seen) -> tuple[Tensor, dict[str, Any]]:
        states, rows = self._started(), len(seen.observations)
        if self._is_training:
            self._check_ready_to_train(rows)
        if states.rows() != rows:
            states.restart(rows)
        inputs = self._scaled(seen)
        with self._autocast():
            actions, outputs = _compat.act(self.policy, inputs | states.inputs("policy"), "policy")
        acted = {"policy": outputs}
        if self._is_training:
            # Straight after the policy: a shared model may keep its trunk between the two calls.
            values, acted["value"] = self._values(inputs)
            # Copies, since an environment may overwrite its observations when it steps.
            kept = Seen(
                seen.observations.clone(), None if seen.states is None else seen.states.clone()
            )
            self._acted = (
                kept,
                {"log_prob": outputs["log_prob"], "values": values, **states.to_store()},
            )
        states.advance(acted)
        return actions, outputs

    def _values(self, inputs: _compat.Inputs) -> tuple[Tensor, dict[str, Any]]:
        with self._autocast():
            values, outputs = _compat.act(
                self.value, inputs | self._started().inputs("value"), "value"
            )
        return self._value_preprocessor(values.float(), inverse=True), outputs

    def _record(
        self,
        following: Seen,
        actions: Tensor,
        rewards: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        progress: tuple[int, int],
    ) -> None:
        if self._is_training:
            if self._acted is None:
                raise RuntimeError("expected a call of act() before each record_transition()")
            (seen, others), self._acted = self._acted, None
            if shaper := self._settings.rewards_shaper:
                rewards = shaper(rewards, *progress)
            flags = {"terminated": terminated, "truncated": truncated}
            self._store(seen, actions=actions, rewards=rewards, **flags, **others)
            self._following = following
        self._started().reset(terminated.logical_or(truncated))

    def _learn(self) -> None:
        assert self._windows is not None
        self.value.eval()
        with torch.no_grad():
            last_values, _ = self._values(self._scaled(self._following))
        self.value.train()
        update(self, self._started(), self._windows, last_values)

    def _check_ready_to_train(self, rows: int) -> None:
        if self.value is None or self.memory is None:
            missing = "value model" if self.value is None else "memory"
            raise ValueError(
                f"expected a value model and a memory to train with, found no {missing}"
            )
        rollouts = self._settings.rollouts
        if (self.memory.memory_size, self.memory.num_envs) != (rollouts, rows):
            raise ValueError(
                f"expected a memory of one rollout, memory_size={rollouts} and num_envs={rows}, "
                f"found memory_size={self.memory.memory_size} and num_envs={self.memory.num_envs}"
            )
        if self._windows is None:
            if self._sequence_length > rollouts:
                warnings.warn(
                    f"sequence_length is {self._sequence_length}, but sequences end with the "
                    f"rollout, after {rollouts} steps: the rest is padding, which costs time",
                    stacklevel=2,
                )
            self._windows = Windows(rollouts, rows, self._sequence_length, self.memory.device)
