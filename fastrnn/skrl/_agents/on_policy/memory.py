"""Stores one rollout, and works out its returns and advantages."""

from typing import Any

import torch
from torch import Tensor

from fastrnn._rl import returns
from fastrnn._rl.replay import States
from fastrnn._rl.rollout import Rollout
from fastrnn.skrl._agents.common import scalers
from fastrnn.skrl._agents.common.memory import Memory, gather
from fastrnn.skrl._models.recurrent import RecurrentMixin, StartStates

_UNPACKED_ROWS = 512  # at a time; about a minibatch, whose pixels must fit in float32 anyway


class RolloutMemory(Memory):
    """Keeps the states that each step started from, so that a sequence replays exactly."""

    @torch.inference_mode(False)
    def __init__(self, agent: Any, states: States, length: int) -> None:
        super().__init__(agent)
        self.rollout = Rollout(self.size, self.num_envs, length, self.device)
        self._length = length
        self._names = {r: [f"rnn_{r}_{i}" for i in range(len(own))] for r, own in states.items()}
        shapes = {name: state.shape[1:] for name, state in self.named(states).items()}
        columns = "log_prob", "values", "final_values", "returns", "advantages"
        self.allocate(torch.float32, **dict.fromkeys(columns, 1), **shapes)
        self.storage.reset()

    def named(self, states: States) -> dict[str, Tensor]:
        """Returns the states as `[num_envs, layers, H]`, under their names in skrl's memory."""
        pairs = (
            pair for r, own in states.items() for pair in zip(self._names[r], own, strict=True)
        )
        return {name: state.transpose(0, 1) for name, state in pairs}

    def start_states(self, model: Any, role: str, positions: Tensor) -> list[Tensor]:
        """Returns the states from which a model replays the sequences at `positions`."""
        mixin = isinstance(model, RecurrentMixin)
        where = positions[:: self._length] if mixin else positions
        states = [gather(self.storage.tensors[n], where).transpose(0, 1) for n in self._names[role]]
        return StartStates(states, self._length) if mixin else states

    def finish(
        self, last_values: Tensor, last_finite: Tensor, settings: Any, own: dict[str, Any]
    ) -> Tensor:
        """Writes returns and advantages, and lays out the rollout's columns for the update.

        `last_values` are of the observations after the last step, and `own` are the scalers.
        Returns the share of the returns' variance that the rollout's values explain.
        """
        stored, has_spread = self.storage.tensors, len(self.storage) > 1
        rewards, values = stored["rewards"], stored["values"].clone()
        ended = stored["terminated"], stored["truncated"]
        finite = torch.cat([rewards.isfinite() & values.isfinite(), last_finite[None]])
        done, later = ended[0] | ended[1], torch.cat([values.nan_to_num_(0)[1:], last_values[None]])
        usable = returns.usable_steps(finite[:-1], finite[1:], done)
        later = returns.successor_values(
            stored["final_values"], later, *ended, settings.time_limit_bootstrap
        )
        rest = values, later, usable, done, settings.discount_factor, settings.gae_lambda
        advantages, scaler = returns.estimate_advantages(rewards, *rest), own["values"]
        usual = returns.estimate_advantages(scalers.clip_outliers(scaler, rewards), *rest)
        targets = {"values": (values, values), "returns": (advantages + values, usual + values)}
        spread = targets["returns"][0].var(correction=0)
        explained = torch.where(spread > 0, 1 - advantages.var(correction=0) / spread, 0)
        for name, (raw, seen) in targets.items():
            if has_spread:  # one transition has no variance to scale by
                scalers.learn(scaler, seen)
            stored[name].copy_(scaler(raw))
        if has_spread:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        stored["advantages"].copy_(advantages)

        for name in ("actions", "truncated", "log_prob", "values", "returns", "advantages"):
            self.rollout.lay_out(name, stored[name])
        self.rollout.lay_out("forget", self.forget)
        self.rollout.lay_out("loss_weights", returns.loss_weights(usable))
        for name, x in self.observed().items():
            # A plain scaler would give the same in every epoch. Pixels stay small until needed.
            if scalers.is_plain(own[name]) and name not in self.packings:
                self.rollout.lay_out(name, own[name](x))
        return explained

    def update_scalers(self, own: dict[str, Any]) -> None:
        """Shows the rollout's observations to the scalers, in blocks where they hold pixels."""
        for name, table in self.observed().items() if len(self.storage) > 1 else ():
            rows = table.flatten(0, 1)[: len(self.storage)]
            blocks = -(-len(rows) // _UNPACKED_ROWS) if name in self.packings else 1
            for block in rows.tensor_split(blocks):
                scalers.learn_observations(own[name], self.unpacked({name: block})[name])

    def tensors(self) -> list[Tensor]:
        return [*super().tensors(), *self.rollout.columns.values()]
