"""PPO's update on one rollout."""

from typing import NamedTuple

import torch
from skrl import config
from skrl.resources.schedulers.torch import KLAdaptiveLR
from torch import Tensor

from fastrnn.skrl import _models
from fastrnn.skrl._agent import RecurrentAgent
from fastrnn.skrl._returns import estimate_advantages
from fastrnn.skrl._settings import PpoSettings
from fastrnn.skrl._windows import Minibatch, Windows


class _Losses(NamedTuple):
    policy: Tensor
    value: Tensor
    entropy: Tensor


def update(
    agent: RecurrentAgent, settings: PpoSettings, windows: Windows, last_values: Tensor
) -> None:
    scheduler = getattr(agent, "scheduler", None)
    everything = torch.arange(len(agent.memory), device=agent.memory.device)
    has_spread = len(everything) > 1  # one transition has no variance to scale by
    _write_targets(agent, settings, last_values, has_spread)
    history, deviation = [], None
    for _ in range(settings.learning_epochs):
        divergences = []
        for batch in windows.shuffled(settings.mini_batches):
            with agent._autocast():
                losses, divergence = _losses(agent, settings, batch)
            divergences.append(divergence)
            deviation = batch.mean(agent.policy.distribution(role="policy").stddev.detach())
            if settings.kl_threshold and _mean_over_ranks(divergence) > settings.kl_threshold:
                break
            loss = losses.policy + losses.value + losses.entropy
            agent._descend(agent.optimizer, loss, (agent.policy, agent.value))
            agent.scaler.update()
            history.append(torch.stack(losses).detach())
        if isinstance(scheduler, KLAdaptiveLR):
            scheduler.step(_mean_over_ranks(torch.stack(divergences).mean()))
        elif scheduler:
            scheduler.step()
    # Only now: the stored states and log-probabilities hold for the scalers as they were.
    agent._scaled(agent._stored_seen(everything), train=has_spread)

    if history:
        policy, value, entropy = torch.stack(history).mean(0).tolist()
        agent.track_data("Loss / Policy loss", policy)
        agent.track_data("Loss / Value loss", value)
        if settings.entropy_loss_scale:
            agent.track_data("Loss / Entropy loss", entropy)
    if deviation is not None:
        agent.track_data("Policy / Standard deviation", deviation.item())
    if scheduler:
        agent.track_data("Learning / Learning rate", scheduler.get_last_lr()[0])


@torch.no_grad()
def _write_targets(
    agent: RecurrentAgent, settings: PpoSettings, last_values: Tensor, has_spread: bool
) -> None:
    memory = agent.memory
    names = ("rewards", "values", "terminated", "truncated")
    rewards, values, terminated, truncated = map(memory.get_tensor_by_name, names)
    advantages = estimate_advantages(rewards, values, last_values, terminated, truncated, settings)
    returns = advantages + values
    memory.set_tensor_by_name("values", agent._value_preprocessor(values, train=has_spread))
    memory.set_tensor_by_name("returns", agent._value_preprocessor(returns, train=has_spread))
    if has_spread:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    memory.set_tensor_by_name("advantages", advantages)


def _losses(
    agent: RecurrentAgent, settings: PpoSettings, batch: Minibatch
) -> tuple[_Losses, Tensor]:
    """The three losses, and an estimate of the KL divergence from the rollout's policy."""

    def stored(name: str) -> Tensor:
        return agent._stored(name, batch.positions)

    inputs = agent._scaled(agent._stored_seen(batch.positions))
    flags = _models.flags(stored("terminated"), stored("truncated"))
    replay = agent._started().stored_inputs(stored, flags)

    taken = {"taken_actions": stored("actions")}
    _, outputs = _models.act(agent.policy, inputs | taken | replay["policy"], "policy")
    # A padded row's ratio means nothing, and might overflow.
    log_ratio = torch.where(batch.weight > 0, outputs["log_prob"] - stored("log_prob"), 0)
    ratio, advantages = log_ratio.exp(), stored("advantages")
    clipped = ratio.clamp(1 - settings.ratio_clip, 1 + settings.ratio_clip)
    policy_loss = -batch.mean(torch.min(advantages * ratio, advantages * clipped))
    divergence = batch.mean((ratio - 1 - log_ratio).detach())

    entropy_loss = torch.zeros_like(policy_loss)
    if settings.entropy_loss_scale:
        entropy = agent.policy.get_entropy(role="policy")
        entropy_loss = -settings.entropy_loss_scale * batch.mean(entropy)

    values, _ = _models.act(agent.value, inputs | replay["value"], "value")
    if settings.value_clip is not None:
        before = stored("values")
        values = before + (values - before).clamp(-settings.value_clip, settings.value_clip)
    value_loss = settings.value_loss_scale * batch.mean((values - stored("returns")).square())
    return _Losses(policy_loss, value_loss, entropy_loss), divergence


def _mean_over_ranks(value: Tensor) -> float:
    """Every process must make the same decision, or one would wait for the others for ever."""
    if config.torch.is_distributed:
        value = value / config.torch.world_size
        torch.distributed.all_reduce(value)
    return float(value)
