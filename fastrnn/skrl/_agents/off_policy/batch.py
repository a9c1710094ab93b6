"""A batch of windows, as an off-policy algorithm sees it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn._rl import optimizers, returns
from fastrnn._rl.replay import States, Window
from fastrnn._rl.statistics import spread
from fastrnn.skrl._agents.common.statistics import spread_tags
from fastrnn.skrl._models import sequences
from fastrnn.skrl._models.sequences import Sequences

TARGET = "target_"  # before a role, makes that of its target network


class Networks(NamedTuple):
    models: dict[str, Any]  # by role
    critics: Sequence[str]
    critic_weights: list[Tensor]  # without those that the policy shares
    share_weights: bool  # whether the critics' step changes the policy too


class ReplayBatch:
    """Tensors are `[windows, L, ...]`, or have L + 1 steps with the lookahead.

    Every network starts from its own stored state, and a target from that of the network it
    follows. It has been through the burn-in by the time that anything here runs it.
    """

    def __init__(
        self,
        networks: Networks,
        window: Window,
        stored: Sequences,
        states: States,
        bootstrap: bool,
        reporting: bool,
    ) -> None:
        """`stored` has a critic's inputs, "rewards", and "ended", which is `terminated` alone.

        Where final observations are spliced in, it also has "trained".
        """
        self.networks, self.report = networks, dict[str, Tensor]()
        self._length, self._bootstrap, self._reporting = window.train, bootstrap, reporting
        rewards, ended = (stored.pop(name)[:, window.burn_in :] for name in ("rewards", "ended"))
        trained, steps = stored.pop("trained", None), rewards.shape[1] - 1
        self._burn_in = sequences.cut(stored, 0, window.burn_in) if window.burn_in else None
        self._ahead = sequences.cut(stored, window.burn_in, window.burn_in + steps + 1)
        self._trained = sequences.cut(self._ahead, 0, steps)
        self._stored_states, self._states = states, States()

        finite = rewards.isfinite()
        usable = returns.usable_steps(finite[:, :-1], finite[:, 1:], self._trained["terminated"])
        if trained is not None:
            usable &= trained[:, window.burn_in : -1]
        self._weights = returns.loss_weights(usable)
        self._rewards, self._ended = rewards[:, :-1].nan_to_num(0), ended[:, :-1]

    def act(self, role: str = "policy", lookahead: bool = False) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities, which are 0 for a policy that draws nothing."""
        inputs = dict(self._ahead if lookahead else self._trained)
        del inputs["taken_actions"]
        actions, log_prob, _ = self._forward(role, inputs)
        return actions, actions.new_zeros(*actions.shape[:2], 1) if log_prob is None else log_prob

    def values(self) -> list[Tensor]:
        """Each critic's, of the actions that were taken."""
        return [self._forward(role, self._trained).result for role in self.networks.critics]

    def values_of(self, actions: Tensor, critics: int | None = None) -> list[Tensor]:
        """The first `critics`', or all. Their own weights get no gradient."""
        inputs = self._trained | {"taken_actions": actions}
        with optimizers.frozen(self.networks.critic_weights):
            return [self._forward(role, inputs).result for role in self.networks.critics[:critics]]

    def target_values_of(self, actions: Tensor) -> list[Tensor]:
        """Each target critic's, with the lookahead."""
        inputs = self._ahead | {"taken_actions": actions}
        return [self._forward(TARGET + role, inputs).result for role in self.networks.critics]

    def targets(self, values: Tensor, discount: float) -> Tensor:
        """`reward + discount * the successor's value`, from `values` with the lookahead."""
        flags = self._ended, self._trained["truncated"]
        later = returns.successor_values(values[:, :-1], values[:, 1:], *flags, self._bootstrap)
        targets = self._rewards + discount * later
        self.track_spread("Target / Target", targets)
        return targets

    def mean(self, losses: Tensor) -> Tensor:
        """Over the steps that count, and over any axes before the windows."""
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
        # After skrl's examples a target reads a second slot of states, which one step lacks.
        name = owner if self._length == 1 and states else role
        if self._burn_in and role not in self._states:
            past = {key: self._burn_in[key] for key in inputs}
            with torch.no_grad():
                states = sequences.advance(model, name, past, states, self._length)
            self._states[role] = states
        return sequences.forward(model, name, inputs, states, self._length)
