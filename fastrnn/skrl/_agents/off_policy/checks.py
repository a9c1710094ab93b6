"""Finds the mistakes with which an off-policy agent would run, and learn nothing."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from skrl.resources.schedulers.torch import KLAdaptiveLR
from torch import Tensor

from fastrnn._rl.replay import Window
from fastrnn.skrl._agents.common import schedules
from fastrnn.skrl._agents.off_policy.batch import TARGET
from fastrnn.skrl._compat import api, private
from fastrnn.skrl._models import calls, sequences
from fastrnn.skrl._models.recurrent import RecurrentMixin

_SEQUENCES = 2


def check_demonstration(memory: Any, newest: Tensor) -> None:
    """Refuses a demonstration that lacks a value or a row. `newest` indexes its steps."""
    names = [n for n in (*api.OBSERVED, "actions", "rewards") if n in memory.tensors]
    if memory.env_index:
        found = f"a step of only {memory.env_index}"
    elif faulty := [name for name in names if not memory.tensors[name][newest].isfinite().all()]:
        found = (
            f"{len(newest) * memory.num_envs} transitions whose {faulty} are missing or not finite"
        )
    else:
        return
    raise ValueError(
        f"expected demonstrations in whole steps of {memory.num_envs} rows, with {names}, "
        f"terminated and truncated, found {found}: call memory.reset(), and add them again once "
        "the trainer is made, or after agent.init()"
    )


def check_agent(agent: Any, critics: Sequence[str], window: Window) -> None:
    for role in critics:
        for each in (role, TARGET + role):
            calls.check_unclipped(agent.models.get(each), each)
        if (critic := agent.models.get(role)) is not None:
            with _without_side_effects(critic):
                _check_critic(critic, role, window.train)
    for role, model in agent.models.items() if window.burn_in % window.train else ():
        if model is not None and not isinstance(model, RecurrentMixin) and calls.zero_states(model):
            raise ValueError(
                f"expected burn_in to be a multiple of sequence_length, {window.train}, found "
                f"{window.burn_in}: {role} is written by hand, and takes only whole sequences"
            )

    if any(isinstance(each, KLAdaptiveLR) for each in schedules.schedulers(agent).values()):
        warnings.warn(
            "an off-policy agent has no KL divergence to give KLAdaptiveLR, so the learning rate "
            "will never change: remove learning_rate_scheduler, or choose another",
            stacklevel=2,
        )
    if private.clips_samples(agent.policy):
        warnings.warn(
            "the policy has clip_actions=True. A clipped action has no gradient and the wrong "
            "log-probability, and SAC may learn nothing: use fastrnn.skrl.SquashedGaussianMixin",
            stacklevel=2,
        )


def _check_critic(critic: Any, role: str, length: int) -> None:
    """Checks that a critic's value depends on the action, and that its state does not.

    It looks at autograd's graph and not at values, because a head may start with zero weights.
    """
    shape = _SEQUENCES, length
    inputs = calls.zero_inputs(critic, *shape)
    never = torch.zeros(*shape, 1, dtype=torch.bool, device=critic.device)
    inputs |= calls.flags(never, never)
    actions = inputs["taken_actions"].requires_grad_()
    states = calls.zero_states(critic, _SEQUENCES)
    values, _, states = sequences.forward(critic, role, inputs, states, length, final=True)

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
def _without_side_effects(model: Any) -> Iterator[None]:
    """Runs a model as in training, and leaves the random state and any batch statistics alone."""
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
