"""Finds at start-up the mistakes with which SAC would run, and learn nothing."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from skrl.resources.schedulers.torch import KLAdaptiveLR
from skrl.utils.spaces.torch import compute_space_size
from torch import Tensor

from fastrnn.skrl._agents.base import RecurrentAgent
from fastrnn.skrl._agents.sac_update import CRITICS, TARGETS
from fastrnn.skrl._models import calls, sequences

_SEQUENCES = 2


def check(agent: RecurrentAgent) -> None:
    for role in (*CRITICS, *TARGETS):
        calls.check_unclipped(agent.models.get(role), role)
    for role in CRITICS:
        if (critic := agent.models.get(role)) is not None:
            with _without_a_trace(critic):
                _check_critic(agent, critic, role)

    schedulers = [getattr(agent, f"{name}_scheduler", None) for name in ("policy", "critic")]
    if any(isinstance(scheduler, KLAdaptiveLR) for scheduler in schedulers):
        warnings.warn(
            "SAC has no KL divergence to give KLAdaptiveLR, so the learning rate will never "
            "change: remove learning_rate_scheduler, or choose another",
            stacklevel=2,
        )
    if getattr(agent.policy, "_g_clip_actions", False):
        warnings.warn(
            "the policy has clip_actions=True. A clipped action has no gradient and the wrong "
            "log-probability, and SAC may learn nothing: use fastrnn.skrl.SquashedGaussianMixin",
            stacklevel=2,
        )


def _check_critic(agent: RecurrentAgent, critic: Any, role: str) -> None:
    """By autograd's graph and not by values, since a head may start at zero."""
    shape = _SEQUENCES, agent._length
    # Users may give their spaces to the models alone.
    inputs = {
        name: torch.zeros(
            *shape, compute_space_size(space, occupied_size=True), device=critic.device
        )
        for name, space in calls.input_spaces(critic).items()
        if space is not None
    }
    never = torch.zeros(*shape, 1, dtype=torch.bool, device=critic.device)
    inputs |= calls.flags(never, never)
    actions = inputs["taken_actions"].requires_grad_()
    states = calls.zero_states(critic, _SEQUENCES)
    values, _, states = sequences.run(critic, role, inputs, states, agent._length, final=True)

    if values.shape != (*shape, 1):
        raise ValueError(f"expected one value a row from {role}, found {list(values.shape[2:])}")
    if not _depends(values, actions):
        raise ValueError(
            f"the value of {role} does not depend on inputs['taken_actions'], so the policy could "
            "learn nothing from it: join the actions to its features, after any recurrent layer"
        )
    if any(_depends(state, actions) for state in states):
        raise ValueError(
            f"{role} feeds inputs['taken_actions'] into its recurrent layer, where the policy's "
            "fresh actions would rewrite history: join them to the features after that layer"
        )


def _depends(result: Tensor, source: Tensor) -> bool:
    if not result.requires_grad:
        return False
    (grad,) = torch.autograd.grad(result.sum(), source, retain_graph=True, allow_unused=True)
    return grad is not None


@contextlib.contextmanager
def _without_a_trace(model: Any) -> Iterator[None]:
    """With gradients, in training mode. Leaves the random state and any batch statistics alone."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    devices = [model.device] if model.device.type == "cuda" else []
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.random.fork_rng(devices),
            calls.in_training(model),
        ):
            yield
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)
