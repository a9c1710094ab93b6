"""`PPO_RNN`: collects rollouts whose stored states replay exactly."""

import warnings

import torch
from skrl.agents.torch import ppo
from torch import Tensor

from fastrnn._rl.optimizers import ReadsRates
from fastrnn._rl.windows import Windows
from fastrnn.skrl._agents import settings as _settings
from fastrnn.skrl._agents.base import RecurrentAgent
from fastrnn.skrl._agents.ppo_update import update
from fastrnn.skrl._compat.hooks import Inputs, Outcome
from fastrnn.skrl._models import calls
from fastrnn.skrl._models.states import States


class PPO_RNN(RecurrentAgent, ppo.PPO_RNN):
    """skrl's `PPO_RNN`, with the same arguments, configuration and checkpoints, and these mended:

    - The state stored with a step is the one that the step started from.
    - Truncation ends an advantage and resets the state, in training as in the rollout.
    - Observation scalers stand still through a rollout and its update, so the first ratio is 1.
    - Minibatches are whole sequences in a new order each epoch, for any `sequence_length`.
    """

    _ACTING = ("policy", "value")
    _OPTIMIZERS = ("optimizer",)
    optimizer, scheduler = ReadsRates(), ReadsRates()

    @property
    def _settings(self) -> _settings.PpoSettings:
        return _settings.read(_settings.PpoSettings, self.cfg)

    def _start(self) -> None:
        calls.check_unclipped(self.value, "value")
        super()._start()
        self._windows: Windows | None = None
        self._rollout = 0  # skrl's count of steps towards the next update
        if self.memory is not None:
            states = {name: state.shape[1:] for name, state in self._started().to_store().items()}
            self._allocate(torch.float32, log_prob=1, values=1, returns=1, advantages=1, **states)
            self.memory.reset()

    def _also_to_store(self, inputs: Inputs, states: States, acted: dict[str, Inputs]) -> Inputs:
        values, acted["value"] = self._values(inputs, states)
        return {"log_prob": acted["policy"]["log_prob"], "values": values}

    def _values(self, inputs: Inputs, states: States) -> tuple[Tensor, Inputs]:
        """Straight after the policy: a shared model may keep its trunk between the two calls."""
        with self._autocast():
            values, outputs = calls.act(self.value, inputs | states.inputs("value"), "value")
        if values.shape != (states.rows, 1):
            raise ValueError(
                f"expected values of shape {[states.rows, 1]}, found {[*values.shape]}"
            )
        return self._value_preprocessor(values.float(), inverse=True), outputs

    def _before_storing(self, sample: dict[str, Tensor], outcome: Outcome) -> None:
        self._following = outcome.following
        if self._windows is None:
            rollouts, rows = self.memory.memory_size, self.memory.num_envs
            if self._length > rollouts:
                warnings.warn(
                    f"sequence_length is {self._length}, but sequences end with the rollout, after "
                    f"{rollouts} steps: the rest is padding, which costs time",
                    stacklevel=2,
                )
            self._windows = Windows(rollouts, rows, self._length, self.memory.device)

    def _update_weights(self) -> None:
        assert self._windows is not None
        states, inputs = self._started(), self._scaled(self._following)
        self.value.eval()
        with torch.no_grad(), self._autocast():
            if self.policy is self.value:
                calls.act(self.policy, inputs | states.inputs("policy"), "policy")
            last_values, _ = self._values(inputs, states)
        self.value.train()
        update(self, self._settings, self._windows, last_values)

    def _obstacle_to_training(self, rows: int) -> str | None:
        if self.value is None or self.memory is None:
            missing = "value model" if self.value is None else "memory"
            return f"expected a value model and a memory to train with, found no {missing}"
        rollouts = self._settings.rollouts
        if (self.memory.memory_size, self.memory.num_envs) != (rollouts, rows):
            return (
                f"expected a memory of one rollout, memory_size={rollouts} and num_envs={rows}, "
                f"found memory_size={self.memory.memory_size} and num_envs={self.memory.num_envs}"
            )
        return None
