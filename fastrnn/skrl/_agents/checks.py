"""Finds the mistakes with which an agent would run, and learn nothing."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from skrl.resources.schedulers.torch import KLAdaptiveLR
from skrl.utils.spaces.torch import compute_space_size
from torch import Tensor, nn

from fastrnn._rl.flags import Flags
from fastrnn._rl.replay import Window
from fastrnn.skrl._agents.replay_batch import TARGET
from fastrnn.skrl._compat import api
from fastrnn.skrl._models import calls, sequences
from fastrnn.skrl._models.recurrent import RecurrentMixin

_SEQUENCES = 2
_ROUNDING_DIVERGENCE = 1e-4  # far above what tf32 causes, and far below a usual `kl_threshold`


def check_sequences(rollouts: int, rows: int, length: int, mini_batches: int) -> None:
    if length > rollouts:
        warnings.warn(
            f"sequence_length is {length}, but sequences end with the rollout, after "
            f"{rollouts} steps: the rest is padding, which costs time",
            stacklevel=2,
        )
    if (count := -(-rollouts // length) * rows) < mini_batches:
        warnings.warn(
            f"mini_batches is {mini_batches}, but a rollout has {count} sequences, so an epoch "
            f"takes {count} steps: lower mini_batches or sequence_length, or add environments",
            stacklevel=2,
        )


class RatioCheck:
    """Warns once of a policy that acts otherwise than it trains, so that no ratio starts at 1."""

    def __init__(self, policy: nn.Module, device: torch.device) -> None:
        self._policy, self._diverged, self._warned = policy, Flags((), device), False
        if layers := self._named(_differs_in_training):
            self._warn(f"remove {layers}, or set the dropout to 0; LayerNorm is safe")

    def add(self, divergence: Tensor) -> None:
        """That of an update's first minibatch, which finds what torch's own layers do not cause."""
        self._diverged.set(divergence > _ROUNDING_DIVERGENCE)
        if not self._warned and self._diverged.peek():
            own = self._named(lambda m: not type(m).__module__.startswith(("torch.", "fastrnn.")))
            self._warn(
                "unless its weights were changed during the rollout, look for self.training or a "
                f"random draw in its compute{own and ', and in '}{own}"
            )

    def _named(self, wanted: Any) -> str:
        found = [(name, m) for name, m in self._policy.named_modules() if name and wanted(m)]
        return ", ".join(f"layer {name!r} ({type(module).__name__})" for name, module in found)

    def _warn(self, advice: str) -> None:
        self._warned = True
        warnings.warn(
            f"the policy acts otherwise than it trains, so PPO's first ratio is not 1: {advice}",
            stacklevel=3,
        )


def _differs_in_training(module: nn.Module) -> bool:
    if isinstance(module, nn.RNNBase):
        return module.dropout > 0 and module.num_layers > 1
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if "_DropoutNd" in kinds or "MultiheadAttention" in kinds:
        return bool(getattr(module, "p", 0) or getattr(module, "dropout", 0))
    return bool(kinds & {"_BatchNorm", "RReLU"} or getattr(module, "track_running_stats", False))


def check_demonstration(memory: Any, steps: int) -> None:
    """The memory's newest `steps`."""
    names = [n for n in (*api.SEEN, "actions", "rewards") if n in memory.tensors]
    newest = torch.arange(memory.memory_index - steps, memory.memory_index, device=memory.device)
    if memory.env_index:
        found = f"a step of only {memory.env_index}"
    elif faulty := [name for name in names if not memory.tensors[name][newest].isfinite().all()]:
        found = f"{steps * memory.num_envs} transitions whose {faulty} are missing or not finite"
    else:
        return
    raise ValueError(
        f"expected demonstrations in whole steps of {memory.num_envs} rows, with {names}, "
        f"terminated and truncated, found {found}: call memory.reset(), and add them again once "
        "the trainer is made, or after agent.init()"
    )


def check_off_policy(agent: Any, critics: Sequence[str], window: Window) -> None:
    for role in critics:
        for each in (role, TARGET + role):
            calls.check_unclipped(agent.models.get(each), each)
        if (critic := agent.models.get(role)) is not None:
            with _without_a_trace(critic):
                _check_critic(critic, role, window.train)
    for role, model in agent.models.items() if window.burn_in % window.train else ():
        if model is not None and not isinstance(model, RecurrentMixin) and calls.zero_states(model):
            raise ValueError(
                f"expected burn_in to be a multiple of sequence_length, {window.train}, found "
                f"{window.burn_in}: {role} is written by hand, and takes only whole sequences"
            )

    schedulers = [getattr(agent, f"{name}_scheduler", None) for name in ("policy", "critic")]
    if any(isinstance(scheduler, KLAdaptiveLR) for scheduler in schedulers):
        warnings.warn(
            "an off-policy agent has no KL divergence to give KLAdaptiveLR, so the learning rate "
            "will never change: remove learning_rate_scheduler, or choose another",
            stacklevel=2,
        )
    if getattr(agent.policy, "_g_clip_actions", False):
        warnings.warn(
            "the policy has clip_actions=True. A clipped action has no gradient and the wrong "
            "log-probability, and SAC may learn nothing: use fastrnn.skrl.SquashedGaussianMixin",
            stacklevel=2,
        )


def _check_critic(critic: Any, role: str, length: int) -> None:
    """By autograd's graph and not by values, since a head may start at zero."""
    shape = _SEQUENCES, length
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
