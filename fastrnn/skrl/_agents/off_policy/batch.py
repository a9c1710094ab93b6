"""A batch of windows, as an off-policy algorithm sees it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn._rl import optimizers, returns
from fastrnn._rl.replay import States, Window
from fastrnn._rl.statistics import spread, spread_tags
from fastrnn.skrl._models import sequences
from fastrnn.skrl._models.sequences import Sequences

TARGET = "target_"  # before a role, makes that of its target network


class Networks(NamedTuple):
    models: dict[str, Any]  # by role
    critics: Sequence[str]
    critic_weights: list[Tensor]  # without those that the policy shares
    share_weights: bool  # whether the critics' step changes the policy too


class ReplayBatch:
    """Runs the networks over a batch of windows, and weighs their losses.

    Tensors are `[windows, steps, ...]`. The lookahead is one further step, which gives the last
    step its successor. Each network starts from its own stored state, and a target from the state
    of the network that it follows. Every method runs a network's burn-in first.
    """

    def __init__(
        self,
        networks: Networks,
        window: Window,
        stored: Sequences,
        inputs: Sequences,
        states: States,
        bootstrap: bool,
        reporting: bool,
    ) -> None:
        """Takes the result of `ReplayMemory.windows`, and a critic's `inputs` for those windows."""
        self.networks, self.report = networks, dict[str, Tensor]()
        self._length, self._bootstrap, self._reporting = window.train, bootstrap, reporting
        start, stop = window.burn_in, stored["rewards"].shape[1]
        self._burn_in = sequences.cut(inputs, 0, start) if start else None
        self._ahead = sequences.cut(inputs, start, stop)
        self._trained = sequences.cut(inputs, start, stop - 1)
        self._stored_states, self._states = states, States()

        self._ends = stored["terminated"][:, start:-1], stored["truncated"][:, start:-1]
        finite, done = stored["rewards"][:, start:].isfinite(), self._ends[0] | self._ends[1]
        usable = returns.usable_steps(finite[:, :-1], finite[:, 1:], done)
        if "trained" in stored:
            usable &= stored["trained"][:, start:-1]
        self._weights = returns.loss_weights(usable)
        self._rewards = stored["rewards"][:, start:-1].nan_to_num(0)

    def act(self, role: str = "policy", lookahead: bool = False) -> tuple[Tensor, Tensor]:
        """Returns actions and their log-probabilities, which are 0 for a deterministic policy."""
        inputs = dict(self._ahead if lookahead else self._trained)
        del inputs["taken_actions"]
        actions, log_prob, _ = self._forward(role, inputs)
        return actions, actions.new_zeros(*actions.shape[:2], 1) if log_prob is None else log_prob

    def values(self) -> list[Tensor]:
        """Returns each critic's values of the actions that were taken."""
        return [self._forward(role, self._trained).result for role in self.networks.critics]

    def values_of(self, actions: Tensor, critics: int | None = None) -> list[Tensor]:
        """Returns the values of `actions` from the first `critics` critics, or from all of them.

        Gradients reach `actions`, but not the critics' weights.
        """
        inputs = self._trained | {"taken_actions": actions}
        with optimizers.frozen(self.networks.critic_weights):
            return [self._forward(role, inputs).result for role in self.networks.critics[:critics]]

    def target_values_of(self, actions: Tensor) -> list[Tensor]:
        """Returns each target critic's values of `actions`, which include the lookahead."""
        inputs = self._ahead | {"taken_actions": actions}
        return [self._forward(TARGET + role, inputs).result for role in self.networks.critics]

    def targets(self, values: Tensor, discount: float) -> Tensor:
        """Computes `reward + discount * the successor's value`. `values` have the lookahead."""
        later = returns.successor_values(
            values[:, :-1], values[:, 1:], *self._ends, self._bootstrap
        )
        targets = self._rewards + discount * later
        self.track_spread("Target / Target", targets)
        return targets

    def mean(self, losses: Tensor) -> Tensor:
        """Averages over the steps that count, and over any axes before the windows."""
        return (losses * self._weights).mean()

    def track(self, tag: str, value: Tensor) -> None:
        if self._reporting:
            self.report[tag] = value.detach().float()

    def track_spread(self, name: str, values: Tensor) -> None:
        if self._reporting:
            self.report.update(zip(spread_tags(name), spread(values.detach().float()), strict=True))

    def track_values(self, values: list[Tensor]) -> None:
        for number, own in enumerate(values, 1):
            self.track_spread(f"Q-network / Q{number}", own)

    def _forward(self, role: str, inputs: Sequences) -> sequences.Output:
        model, owner = self.networks.models[role], role.removeprefix(TARGET)
        states = self._states.get(role, self._stored_states[owner])
        # A target written like skrl's examples reads the state of a sequence's second step. A
        # sequence of one step has none, so the target is called under its owner's role.
        name = owner if self._length == 1 and states else role
        if self._burn_in and role not in self._states:
            past = {key: self._burn_in[key] for key in inputs}
            with torch.no_grad():
                states = sequences.advance(model, name, past, states, self._length)
            self._states[role] = states
        return sequences.forward(model, name, inputs, states, self._length)
