"""SAC's gradient steps, on windows of L + 1 steps."""

from typing import Any

import torch
from skrl.models.torch import Model
from torch import Tensor

from fastrnn._rl import optimizers as _optimizers
from fastrnn._rl.replay import Replay
from fastrnn._rl.returns import successor_values
from fastrnn.skrl._agents.base import RecurrentAgent
from fastrnn.skrl._agents.settings import SacSettings
from fastrnn.skrl._agents.statistics import spread, spread_tags
from fastrnn.skrl._models import calls, sequences
from fastrnn.skrl._models.sequences import Sequences

CRITICS = ("critic_1", "critic_2")
TARGETS = ("target_critic_1", "target_critic_2")

_TAGS = (
    "Loss / Policy loss",
    "Loss / Critic loss",
    *spread_tags("Q-network / Q1", "Q-network / Q2", "Target / Target"),
)
_ENTROPY_TAGS = ("Loss / Entropy loss", "Coefficient / Entropy coefficient")


def update(agent: RecurrentAgent, settings: SacSettings, replay: Replay) -> None:
    reporting = agent.write_interval > 0
    # A coefficient that is learnt is a weight, and one that is not goes with the target.
    entropy = agent._target_entropy if settings.learn_entropy else agent._entropy_coefficient
    fixed = settings, replay, entropy, agent._time_limit_bootstrap, reporting
    step, tags = agent._gradient_step(_step), _TAGS + _ENTROPY_TAGS * settings.learn_entropy
    schedulers = {
        f"Learning / {name.title()} learning rate": scheduler
        for name in ("policy", "critic")
        if (scheduler := getattr(agent, f"{name}_scheduler", None))
    }
    for drawn in replay.draw(settings.gradient_steps, settings.batch_size):
        report = step(*fixed, drawn)
        if report is not None:
            agent._track(tags, report)
        for tag, scheduler in schedulers.items():
            scheduler.step()
            if reporting:
                agent.track_data(tag, scheduler.get_last_lr()[0])
    if settings.learn_entropy:
        agent._entropy_coefficient = agent.log_entropy_coefficient.detach().exp()


def _step(
    agent: RecurrentAgent,
    settings: SacSettings,
    replay: Replay,
    entropy: float | Tensor,
    bootstrap: bool,
    reporting: bool,
    drawn: Tensor,
) -> Tensor | None:
    length = agent._length
    positions, states = replay.windows(drawn, length + 1)
    alpha = agent.log_entropy_coefficient.detach().exp() if settings.learn_entropy else entropy
    inputs = gather(agent, positions, train=True)
    taken, terminated = inputs.pop("taken_actions"), inputs.pop("terminated")
    inputs |= calls.flags(terminated, inputs["truncated"])
    trained = sequences.first_steps(inputs, length)

    def values(roles: tuple[str, str], inputs: Sequences, actions: Tensor) -> list[Tensor]:
        inputs = inputs | {"taken_actions": actions.contiguous()}
        # After skrl's examples a target reads a second slot of states, which one step lacks.
        names = CRITICS if length == 1 and states[CRITICS[0]] else roles
        return [
            sequences.run(agent.models[role], name, inputs, states[owner], length).result
            for role, name, owner in zip(roles, names, CRITICS, strict=True)
        ]

    def act(inputs: Sequences) -> tuple[Tensor, Tensor]:
        return sequences.run_policy(agent.policy, inputs, states["policy"], length)

    with agent._autocast():
        # One pass of the policy serves the targets, and then its own loss.
        actions, log_prob = act(inputs)
        with torch.no_grad():
            soft = torch.min(*values(TARGETS, inputs, actions)) - alpha * log_prob
            ended = terminated[:, :length], trained["truncated"]
            following = successor_values(soft[:, :-1], soft[:, 1:], *ended, bootstrap)
            rewards = agent.memory.tensors_view["rewards"][positions[:, :length]]
            targets = rewards + settings.discount_factor * following
        q1, q2 = values(CRITICS, trained, taken[:, :length])
        critic_loss = (torch.stack([q1, q2]) - targets).square().mean()
    _optimizers.differentiate(agent.scaler.scale(critic_loss), [agent.critic_optimizer])
    agent._optimizer_steps.take(agent.critic_optimizer, agent.scaler, settings.grad_norm_clip)

    critics, optimizers = _optimizers.weights_of(agent.critic_optimizer), [agent.policy_optimizer]
    shared = set(critics) & set(_optimizers.weights_of(*optimizers))
    with agent._autocast(), _optimizers.frozen([p for p in critics if p not in shared]):
        if shared:
            actions, log_prob = act(trained)  # the critics' step has changed the policy too
        log_prob = log_prob[:, :length]
        q1, q2 = values(CRITICS, trained, actions[:, :length])
        loss = policy_loss = (alpha * log_prob - torch.min(q1, q2)).mean()
    if settings.learn_entropy:  # the two losses share no weight, so one backward serves both
        entropy_loss = -agent.log_entropy_coefficient[0] * (log_prob.detach().mean() + entropy)
        loss = loss + entropy_loss
        optimizers.append(agent.entropy_optimizer)
    _optimizers.differentiate(agent.scaler.scale(loss), optimizers)
    agent._optimizer_steps.take(agent.policy_optimizer, agent.scaler, settings.grad_norm_clip)
    if settings.learn_entropy:
        agent._optimizer_steps.take(agent.entropy_optimizer, agent.scaler)

    with torch.no_grad():
        _follow(agent.models, settings.polyak)
        if not reporting:
            return None
        report = [policy_loss, critic_loss, *spread(q1), *spread(q2), *spread(targets)]
        if settings.learn_entropy:
            report += [entropy_loss, agent.log_entropy_coefficient[0].exp()]
        return torch.stack([value.float() for value in report])


def gather(agent: RecurrentAgent, positions: Tensor, train: bool) -> Sequences:
    """The transitions at `positions` as a critic takes them, but with the flags as stored."""
    flat = positions.flatten()
    inputs = agent._scaled(agent._stored_seen(flat), train)
    inputs |= {name: agent._stored(name, flat) for name in ("terminated", "truncated")}
    inputs["taken_actions"] = agent._stored("actions", flat)
    return {name: x.unflatten(0, positions.shape) for name, x in inputs.items()}


def _follow(models: dict[str, Any], polyak: float) -> None:
    """Moves the targets towards their critics: in a launch each, unless they have their own way."""
    for roles in zip(TARGETS, CRITICS, strict=True):
        target, critic = (models[role] for role in roles)
        if type(target).update_parameters is Model.update_parameters:
            torch._foreach_lerp_(list(target.parameters()), list(critic.parameters()), polyak)
        else:
            target.update_parameters(critic, polyak=polyak)
