"""PPO's update on one rollout."""

from typing import NamedTuple

import torch
from skrl import config
from skrl.resources.schedulers.torch import KLAdaptiveLR
from torch import Tensor

from fastrnn.skrl import _compat
from fastrnn.skrl._advantages import estimate_advantages
from fastrnn.skrl._compat import PpoBase, Seen
from fastrnn.skrl._states import States
from fastrnn.skrl._windows import Minibatch, Windows


class _Losses(NamedTuple):
    policy: Tensor
    value: Tensor
    entropy: Tensor


def update(agent: PpoBase, states: States, windows: Windows, last_values: Tensor) -> None:
    settings = agent._settings
    _write_targets(agent, last_values)
    history = []
    for _ in range(settings.learning_epochs):
        divergences = []
        for batch in windows.shuffled(settings.mini_batches):
            with agent._autocast():
                losses, divergence = _losses(agent, states, batch)
            divergences.append(divergence)
            if settings.kl_threshold and _mean_over_ranks(divergence) > settings.kl_threshold:
                break
            _descend(agent, losses.policy + losses.value + losses.entropy)
            history.append(torch.stack(losses).detach())
        if isinstance(agent.scheduler, KLAdaptiveLR):
            agent.scheduler.step(_mean_over_ranks(torch.stack(divergences).mean()))
        elif agent.scheduler:
            agent.scheduler.step()
    # Only now: the stored states and log-probabilities hold for the scalers as they were.
    agent._scaled(agent._stored_seen(), train=True)
    _track(agent, history)


@torch.no_grad()
def _write_targets(agent: PpoBase, last_values: Tensor) -> None:
    memory = agent.memory
    names = ("rewards", "values", "terminated", "truncated")
    rewards, values, terminated, truncated = map(memory.get_tensor_by_name, names)
    advantages = estimate_advantages(
        rewards, values, last_values, terminated, truncated, agent._settings
    )
    returns = advantages + values
    memory.set_tensor_by_name("values", agent._value_preprocessor(values, train=True))
    memory.set_tensor_by_name("returns", agent._value_preprocessor(returns, train=True))
    memory.set_tensor_by_name(
        "advantages", (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    )


def _losses(agent: PpoBase, states: States, batch: Minibatch) -> tuple[_Losses, Tensor]:
    """The three losses, and an estimate of the KL divergence from the rollout's policy."""
    settings = agent._settings

    def stored(name: str) -> Tensor:
        flat: Tensor = agent.memory.tensors_view[name]
        return flat.index_select(0, batch.positions)

    seen = (None if part is None else part[batch.positions] for part in agent._stored_seen())
    inputs = agent._scaled(Seen._make(seen))
    # Models written after skrl's examples reset on `terminated` alone.
    truncated = stored("truncated")
    flags = {"terminated": stored("terminated") | truncated, "truncated": truncated}
    replay = states.stored_inputs(agent.memory, batch.positions, flags)

    taken = {"taken_actions": stored("actions")}
    _, outputs = _compat.act(agent.policy, inputs | taken | replay["policy"], "policy")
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

    values, _ = _compat.act(agent.value, inputs | replay["value"], "value")
    if settings.value_clip > 0:
        before = stored("values")
        values = before + (values - before).clamp(-settings.value_clip, settings.value_clip)
    value_loss = settings.value_loss_scale * batch.mean((values - stored("returns")).square())
    return _Losses(policy_loss, value_loss, entropy_loss), divergence


def _descend(agent: PpoBase, loss: Tensor) -> None:
    agent.optimizer.zero_grad()
    agent.scaler.scale(loss).backward()
    if config.torch.is_distributed:
        for model in dict.fromkeys((agent.policy, agent.value)):
            model.reduce_parameters()
    if (limit := agent._settings.grad_norm_clip) > 0:
        agent.scaler.unscale_(agent.optimizer)
        parameters = [p for group in agent.optimizer.param_groups for p in group["params"]]
        torch.nn.utils.clip_grad_norm_(parameters, limit)
    agent.scaler.step(agent.optimizer)
    agent.scaler.update()


def _mean_over_ranks(value: Tensor) -> float:
    """Every process must make the same decision, or one would wait for the others for ever."""
    if config.torch.is_distributed:
        value = value / config.torch.world_size
        torch.distributed.all_reduce(value)
    return float(value)


def _track(agent: PpoBase, history: list[Tensor]) -> None:
    """Under skrl's tags."""
    if history:
        policy, value, entropy = torch.stack(history).mean(0).tolist()
        agent.track_data("Loss / Policy loss", policy)
        agent.track_data("Loss / Value loss", value)
        if agent._settings.entropy_loss_scale:
            agent.track_data("Loss / Entropy loss", entropy)
    deviation = agent.policy.distribution(role="policy").stddev
    agent.track_data("Policy / Standard deviation", deviation.mean().item())
    if agent.scheduler:
        agent.track_data("Learning / Learning rate", agent.scheduler.get_last_lr()[0])
