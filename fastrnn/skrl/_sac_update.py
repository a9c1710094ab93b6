"""One gradient step of SAC, on windows of L + 1 steps."""

import torch
from torch import Tensor

from fastrnn.skrl import _models, _sequences
from fastrnn.skrl._agent import RecurrentAgent
from fastrnn.skrl._replay import Sample
from fastrnn.skrl._returns import successor_values
from fastrnn.skrl._sequences import Sequences
from fastrnn.skrl._settings import SacSettings

CRITICS = ("critic_1", "critic_2")
TARGETS = ("target_critic_1", "target_critic_2")


def step(agent: RecurrentAgent, settings: SacSettings, sample: Sample) -> None:
    length, states, alpha = agent._length, sample.states, agent._entropy_coefficient
    inputs = gather(agent, sample.positions, train=True)
    taken = inputs.pop("taken_actions")
    trained = _sequences.first_steps(inputs, length)

    def values(roles: tuple[str, str], inputs: Sequences, actions: Tensor) -> list[Tensor]:
        inputs = inputs | {"taken_actions": actions}
        # After skrl's examples a target reads a second slot of states, which one step lacks.
        names = CRITICS if length == 1 and states[CRITICS[0]] else roles
        return [
            _sequences.run(agent.models[role], name, inputs, states[owner], length).result
            for role, name, owner in zip(roles, names, CRITICS, strict=True)
        ]

    def act(inputs: Sequences) -> tuple[Tensor, Tensor]:
        return _sequences.run(agent.policy, "policy", inputs, states["policy"], length)[:2]

    with agent._autocast():
        # One pass of the policy serves the targets, and then its own loss.
        actions, log_prob = act(inputs)
        with torch.no_grad():
            soft = torch.min(*values(TARGETS, inputs, actions)) - alpha * log_prob
            targets = _targets(agent, settings, sample.positions[:, :length], soft)
        q1, q2 = values(CRITICS, trained, taken[:, :length])
        critic_loss = ((q1 - targets).square().mean() + (q2 - targets).square().mean()) / 2
    agent._descend(agent.critic_optimizer, critic_loss, (agent.critic_1, agent.critic_2))

    with agent._autocast():
        if _share_weights(agent.policy_optimizer, agent.critic_optimizer):
            actions, log_prob = act(trained)  # the critics' step has changed the policy too
        log_prob = log_prob[:, :length]
        q1, q2 = values(CRITICS, trained, actions[:, :length])
        policy_loss = (alpha * log_prob - torch.min(q1, q2)).mean()
    agent._descend(agent.policy_optimizer, policy_loss, (agent.policy,))

    tracked = {"Loss / Policy loss": policy_loss, "Loss / Critic loss": critic_loss}
    if settings.learn_entropy:
        excess = log_prob.detach() + agent._target_entropy
        entropy_loss = -(agent.log_entropy_coefficient * excess).mean()
        agent._descend(agent.entropy_optimizer, entropy_loss, models=())
        agent._entropy_coefficient = agent.log_entropy_coefficient.detach().exp()
        tracked["Loss / Entropy loss"] = entropy_loss
        tracked["Coefficient / Entropy coefficient"] = agent._entropy_coefficient[0]
    agent.scaler.update()

    for target, critic in zip(TARGETS, CRITICS, strict=True):
        agent.models[target].update_parameters(agent.models[critic], polyak=settings.polyak)
    for name in ("policy", "critic"):
        if scheduler := getattr(agent, f"{name}_scheduler", None):
            scheduler.step()
            if agent.write_interval > 0:
                tag = f"Learning / {name.title()} learning rate"
                agent.track_data(tag, scheduler.get_last_lr()[0])
    if agent.write_interval > 0:
        spreads = {"Q-network / Q1": q1, "Q-network / Q2": q2, "Target / Target": targets}
        _track(agent, tracked, spreads)


def gather(agent: RecurrentAgent, positions: Tensor, train: bool) -> Sequences:
    """What a critic is given of the transitions at `positions`."""
    flat = positions.flatten()
    inputs = agent._scaled(agent._stored_seen(flat), train)
    inputs |= _models.flags(agent._stored("terminated", flat), agent._stored("truncated", flat))
    inputs["taken_actions"] = agent._stored("actions", flat)
    return {name: x.unflatten(0, positions.shape) for name, x in inputs.items()}


def _share_weights(*optimizers: torch.optim.Optimizer) -> bool:
    first, second = ({p for group in o.param_groups for p in group["params"]} for o in optimizers)
    return not first.isdisjoint(second)


def _targets(
    agent: RecurrentAgent, settings: SacSettings, positions: Tensor, soft: Tensor
) -> Tensor:
    """For L steps, from the soft values of L + 1."""
    names = ("rewards", "terminated", "truncated")
    rewards, terminated, truncated = (agent.memory.tensors_view[name][positions] for name in names)
    following = successor_values(
        soft[:, :-1], soft[:, 1:], terminated, truncated, agent._time_limit_bootstrap
    )
    targets: Tensor = rewards + settings.discount_factor * following
    return targets


@torch.no_grad()
def _track(agent: RecurrentAgent, scalars: dict[str, Tensor], spreads: dict[str, Tensor]) -> None:
    """Under skrl's tags, with one read from the device."""
    for tag, values in spreads.items():
        scalars |= {f"{tag} ({name})": getattr(values, name)() for name in ("max", "min", "mean")}
    numbers = torch.stack([value.float() for value in scalars.values()]).tolist()
    for tag, number in zip(scalars, numbers, strict=True):
        agent.track_data(tag, number)
