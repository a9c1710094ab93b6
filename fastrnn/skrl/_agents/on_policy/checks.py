"""Warns of settings and models that make an on-policy agent waste work or learn wrongly."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastrnn._rl.flags import Flags

_ROUNDING_DIVERGENCE = 1e-4  # far above what tf32 causes, and far below a usual `kl_threshold`


def check_sequences(rollouts: int, num_envs: int, length: int, mini_batches: int) -> None:
    if length > rollouts:
        warnings.warn(
            f"sequence_length is {length}, but sequences end with the rollout, after "
            f"{rollouts} steps: the rest is padding, which costs time",
            stacklevel=2,
        )
    if (count := -(-rollouts // length) * num_envs) < mini_batches:
        warnings.warn(
            f"mini_batches is {mini_batches}, but a rollout has {count} sequences, so an epoch "
            f"takes {count} steps: lower mini_batches or sequence_length, or add environments",
            stacklevel=2,
        )


class RatioCheck:
    """Warns once if the policy computes differently in training, so no ratio starts at 1."""

    def __init__(self, policy: nn.Module, device: torch.device) -> None:
        self._policy, self._diverged, self._warned = policy, Flags((), device), False
        if layers := self._named(_differs_in_training):
            self._warn(f"remove {layers}, or set the dropout to 0; LayerNorm is safe")

    def add(self, divergence: Tensor) -> None:
        """Warns if an update's first minibatch already diverges. This catches users' own layers."""
        self._diverged.set(divergence > _ROUNDING_DIVERGENCE)
        if not self._warned and self._diverged.peek():
            own = self._named(lambda m: not type(m).__module__.startswith(("torch.", "fastrnn.")))
            self._warn(
                "unless its weights were changed during the rollout, look for self.training or a "
                f"random draw in its compute{own and ', and in '}{own}"
            )

    def _named(self, wanted: Callable[[nn.Module], bool]) -> str:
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
    if isinstance(module, (*nn.Dropout.__bases__, nn.MultiheadAttention)):  # every kind of dropout
        return bool(module.dropout if isinstance(module, nn.MultiheadAttention) else module.p)
    # An instance normalisation differs only if it tracks its statistics.
    tracks = getattr(module, "track_running_stats", False)
    return tracks or isinstance(module, (*nn.BatchNorm1d.__bases__, nn.RReLU))
