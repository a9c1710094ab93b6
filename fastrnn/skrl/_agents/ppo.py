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
    """Recurrent PPO, with the arguments, configuration and checkpoints of skrl's agent.

    It trains on whole sequences of the rollout, which it shuffles each epoch. Each sequence starts
    from the state that the models had when they acted, and resets where its episodes ended.

    Args:
        models: "policy" and "value", which may be one model. They act on observations of
            `[num_envs, F]`, with states of `[layers, num_envs, H]`.
        memory: a skrl memory whose `memory_size` equals `rollouts`.
        cuda_graph: whether acting and gradient steps are CUDA graphs on a GPU. With `"auto"`, a
            function that cannot be captured runs eagerly. With True, that is an error.

    Example:
        >>> from fastrnn.skrl import PPO_RNN
        >>> models = {"policy": GaussianPolicy(), "value": Value()}
        >>> memory = RandomMemory(memory_size=16, num_envs=env.num_envs, device=env.device)
        >>> agent = PPO_RNN(models=models, memory=memory, cfg={"rollouts": 16}, **spaces)
        >>> SequentialTrainer(env=env, agents=agent, cfg={"timesteps": 16}).train()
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
