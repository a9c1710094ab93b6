"""PPO's update on one rollout."""

import torch
from skrl.resources.schedulers.torch import KLAdaptiveLR
from torch import Tensor

from fastrnn._rl import optimizers as _optimizers
from fastrnn._rl.graphs import on_host
from fastrnn._rl.returns import estimate_advantages
from fastrnn._rl.windows import Minibatch, Windows
from fastrnn.skrl._agents import scalers as _scalers
from fastrnn.skrl._agents.base import RecurrentAgent
from fastrnn.skrl._agents.settings import PpoSettings
from fastrnn.skrl._models import calls

# A step's report holds the three losses in this order, and then these two.
_LOSSES = ("Loss / Policy loss", "Loss / Value loss", "Loss / Entropy loss")
_DEVIATION, _DIVERGENCE = 3, 4


class _Diverged(Exception):
    """Ends an epoch. Its argument is the report of the step that was not taken."""


def update(
    agent: RecurrentAgent, settings: PpoSettings, windows: Windows, last_values: Tensor
) -> None:
    scheduler = vars(agent).get("scheduler")
    has_spread = len(agent.memory) > 1  # one transition has no variance to scale by
    _write_targets(agent, settings, last_values, has_spread)
    step, taken, reports = agent._gradient_step(_step), [], list[Tensor]()
    for _ in range(settings.learning_epochs):
        reports = []
        for chosen in windows.shuffled(settings.mini_batches):
            try:
                reports.append(step(settings, windows, chosen))
            except _Diverged as stop:
                reports.append(stop.args[0])
                break
            taken.append(reports[-1])
        if isinstance(scheduler, KLAdaptiveLR):
            agent._optimizer_steps.adapt(scheduler, torch.stack(reports)[:, _DIVERGENCE].mean())
        elif scheduler:
            scheduler.step()
    if has_spread:  # only now: the stored states and log-probabilities hold for the old scalers
        agent._scaled(agent._stored_seen(slice(len(agent.memory))), train=True)

    if taken:
        tags = _LOSSES[: 3 if settings.entropy_loss_scale else 2]
        agent._track(tags, torch.stack(taken).mean(0)[: len(tags)])
    if reports:
        agent._track(("Policy / Standard deviation",), reports[-1][_DEVIATION, None])
    if scheduler:
        rate = last_values.new_empty(1, dtype=torch.float64).fill_(scheduler.get_last_lr()[0])
        agent._track(("Learning / Learning rate",), rate)


@torch.no_grad()
def _write_targets(
    agent: RecurrentAgent, settings: PpoSettings, last_values: Tensor, has_spread: bool
) -> None:
    memory, scaler = agent.memory, agent._value_preprocessor
    names = ("rewards", "values", "terminated", "truncated")
    rewards, values, terminated, truncated = map(memory.get_tensor_by_name, names)
    advantages = estimate_advantages(rewards, values, last_values, terminated, truncated, settings)
    for name, raw in (("values", values), ("returns", advantages + values)):
        memory.set_tensor_by_name(name, _scalers.learn(scaler, raw) if has_spread else scaler(raw))
    if has_spread:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    memory.set_tensor_by_name("advantages", advantages)


def _step(agent: RecurrentAgent, settings: PpoSettings, windows: Windows, chosen: Tensor) -> Tensor:
    optimizer = vars(agent)["optimizer"]
    with agent._autocast():
        loss, report = _loss(agent, settings, windows.minibatch(chosen))
    # The divergence goes with the gradients, so every process makes the same decisions.
    _optimizers.differentiate(agent.scaler.scale(loss), [optimizer], report[_DIVERGENCE])

    def stop_if_diverged() -> None:
        if report[_DIVERGENCE].item() > settings.kl_threshold:
            raise _Diverged(report.clone())

    if settings.kl_threshold:
        on_host(stop_if_diverged)
    agent._optimizer_steps.take(optimizer, agent.scaler, settings.grad_norm_clip)
    return report


def _loss(agent: RecurrentAgent, settings: PpoSettings, batch: Minibatch) -> tuple[Tensor, Tensor]:
    """With its report, whose divergence is an estimate of KL from the rollout's policy."""

    def stored(name: str) -> Tensor:
        return agent._stored(name, batch.positions)

    inputs = agent._scaled(agent._stored_seen(batch.positions))
    flags = calls.flags(stored("terminated"), stored("truncated"))
    replay = agent._started().stored_inputs(agent._stored, batch.positions, agent._length, flags)

    taken = {"taken_actions": stored("actions")}
    _, outputs = calls.act(agent.policy, inputs | taken | replay["policy"], "policy")
    log_ratio = batch.without_padding(outputs["log_prob"] - stored("log_prob"))  # it might overflow
    ratio, advantages = log_ratio.exp(), stored("advantages")
    clipped = ratio.clamp(1 - settings.ratio_clip, 1 + settings.ratio_clip)
    policy_loss = -batch.mean(torch.min(advantages * ratio, advantages * clipped))

    values, _ = calls.act(agent.value, inputs | replay["value"], "value")
    if settings.value_clip is not None:
        before = stored("values")
        values = before + (values - before).clamp(-settings.value_clip, settings.value_clip)
    value_loss = settings.value_loss_scale * batch.mean((values - stored("returns")).square())

    loss = entropy_loss = policy_loss + value_loss  # unless there is one, nobody reads the latter
    if settings.entropy_loss_scale:
        entropy = agent.policy.get_entropy(role="policy")
        entropy_loss = -settings.entropy_loss_scale * batch.mean(entropy)
        loss = loss + entropy_loss
    with torch.no_grad():
        deviation = batch.mean(agent.policy.distribution(role="policy").stddev)
        divergence = batch.mean(ratio - 1 - log_ratio)
        return loss, torch.stack([policy_loss, value_loss, entropy_loss, deviation, divergence])
