"""Lets a shared model of skrl's keep its trunk from the policy's call for the value's, safely."""

import functools
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fastrnn._backends import gpu
from fastrnn.skrl._compat.hooks import Inputs


class _Trunk(NamedTuple):
    features: Tensor
    states: Inputs
    signature: list[Any]
    sources: list[Tensor]  # held, so that no other tensor can take their ids


class SharedTrunk:
    """skrl gives the value the policy's last trunk, whatever came of its inputs and weights since.

    Here the value runs the trunk again unless all that it depends on is unchanged.
    """

    _trunk: _Trunk | None = None

    def compute(self, inputs: Inputs, role: str = "") -> tuple[Any, ...]:
        trunk, self._trunk = self._trunk, None
        sources = _sources(self, inputs)
        signature = _signature(self, sources)
        if role == "policy" or (trunk and trunk.signature != signature):
            trunk = None
        self._shared_output = trunk.features if trunk else None  # skrl's
        *results, outputs = super().compute(inputs, role)  # type: ignore[misc]
        features, self._shared_output = self._shared_output, None
        if trunk:
            return *results, outputs | trunk.states
        if signature and features is not None:
            states = {"rnn": list(outputs["rnn"])} if "rnn" in outputs else {}
            self._trunk = _Trunk(features, states, signature, sources)
        return *results, outputs


def _sources(model: Any, inputs: Inputs) -> list[Tensor]:
    given = [x for name, x in inputs.items() if isinstance(x, Tensor) and name != "taken_actions"]
    return [*given, *(inputs.get("rnn") or ()), *model.parameters()]


def _signature(model: Any, sources: list[Tensor]) -> list[Any] | None:
    """Differs once anything has changed. None where a tensor does not count its changes."""
    if any(nn.parameter.is_lazy(tensor) or tensor.is_inference() for tensor in sources):
        return None
    return [
        model.training,
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(model.device.type),
        gpu.is_capturing(model.device),
        _optimizer_steps().total(),
        *((id(tensor), tensor._version) for tensor in sources),
    ]


@functools.cache
def _optimizer_steps() -> Counter[str]:
    """From the first call on. Fused optimisers change a weight and leave its version as it was."""
    steps: Counter[str] = Counter()
    register_optimizer_step_post_hook(lambda *_: steps.update(all=1))
    return steps
