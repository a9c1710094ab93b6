"""Proximal policy optimization (Schulman et al., 2017)."""

import dataclasses

import torch
from skrl.agents.torch import ppo
from torch import Tensor

from fastrnn.skrl._agents.on_policy.agent import OnPolicyAgent, OnPolicySettings, RolloutBatch


@dataclasses.dataclass(frozen=True)
class PpoSettings(OnPolicySettings):
    ratio_clip: float
    value_clip: float | None
    value_loss_scale: float
    entropy_loss_scale: float


class PPO_RNN(OnPolicyAgent, ppo.PPO_RNN):
    """Recurrent PPO, with the arguments, configuration and checkpoints of skrl's. It differs so:

    - The state stored with a step is the one that the step started from.
    - Truncation ends an advantage and resets the state, in training as in the rollout.
    - Observation scalers stand still through a rollout and its update, so the first ratio is 1.
    - Minibatches are whole sequences in a new order each epoch, for any `sequence_length`.
    """

    _SETTINGS = PpoSettings

    def _losses(self, batch: RolloutBatch, settings: PpoSettings) -> dict[str, Tensor]:
        ratio = batch.log_ratio.exp()
        clipped = ratio.clamp(1 - settings.ratio_clip, 1 + settings.ratio_clip)
        surrogate = torch.min(batch.advantages * ratio, batch.advantages * clipped)
        batch.report["Policy / Clip fraction"] = batch.mean(ratio != clipped)

        values, before = batch.values, batch.rollout_values
        if settings.value_clip is not None:
            values = before + (values - before).clamp(-settings.value_clip, settings.value_clip)

        losses = {
            "policy": -batch.mean(surrogate),
            "value": settings.value_loss_scale * batch.mean((values - batch.returns).square()),
        }
        if settings.entropy_loss_scale:
            losses["entropy"] = -settings.entropy_loss_scale * batch.mean(batch.entropy())
        return losses
