"""Models from skrl's own instantiators, with recurrent layers between their containers.

A container is an `nn.Sequential`, which cannot carry a state, but its input is any expression.
So it is cut at each recurrent layer. `net`, with the layers `[256, lstm: 128, 64]`, runs as

    net_before_1 = self.net_before_1_container(observations)
    net = self.net_container(inputs["recur"]("net_lstm_1", net_before_1))
"""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from skrl.models.torch import GaussianMixin
from skrl.utils.model_instantiators import torch as instantiators
from skrl.utils.spaces.torch import compute_space_size
from torch import Tensor

from fastrnn.skrl._compat.hooks import Inputs
from fastrnn.skrl._models import calls
from fastrnn.skrl._models.recurrent import RecurrentMixin
from fastrnn.skrl._models.shared import SharedTrunk
from fastrnn.skrl._models.squashed import SquashedGaussianMixin
from fastrnn.skrl._runner.networks import CELLS, Network

SQUASHED, ACTION_LIMIT = "SquashedGaussianMixin", 1.0
CLASSES: dict[str, Callable[..., Any]] = {
    "GaussianMixin": instantiators.gaussian_model,
    SQUASHED: instantiators.gaussian_model,
    "MultivariateGaussianMixin": instantiators.multivariate_gaussian_model,
    "CategoricalMixin": instantiators.categorical_model,
    "MultiCategoricalMixin": instantiators.multicategorical_model,
    "DeterministicMixin": instantiators.deterministic_model,
}
SHARED = "Shared"

_RECUR = "recur"
_Cells = dict[str, tuple[str, dict[str, Any]]]  # by attribute: the kind, and its keywords


def instantiate(kind: str, num_envs: int, sequence_length: int, **arguments: Any) -> Any:
    """Takes the arguments of skrl's instantiator of `kind`, and returns what that does."""
    if kind == SHARED:
        network, cells = _cut(arguments["parameters"][0]["network"])
        arguments["parameters"] = [each | {"network": network} for each in arguments["parameters"]]
        model = instantiators.shared_model(**arguments)
    else:
        arguments["network"], cells = _cut(arguments["network"])
        if kind == SQUASHED:
            limit = arguments.pop("action_limit", ACTION_LIMIT)
            arguments["action_space"] = _bounded(arguments["action_space"], limit)
        model = CLASSES[kind](**arguments)
    if arguments.get("return_source"):
        return model

    _add_cells(model, cells)
    others: dict[str, list[type]] = {SHARED: [SharedTrunk], SQUASHED: [SquashedGaussianMixin]}
    mixins = *others.get(kind, []), _Recurrent
    model.__class__ = type(type(model).__name__, (*mixins, type(model)), {})
    RecurrentMixin.__init__(model, num_envs, sequence_length)
    if kind == SQUASHED:
        own = inspect.signature(GaussianMixin.__init__).parameters
        SquashedGaussianMixin.__init__(model, **{k: v for k, v in arguments.items() if k in own})
    return model


def _cut(network: Network) -> tuple[Network, _Cells]:
    containers, cells = [], {}
    for container in network:
        name, source = container["name"], container["input"]
        layers, activations, start = container["layers"], container["activations"], 0
        for i, layer in enumerate(layers):
            ((kind, keywords),) = layer.items()
            if kind not in CELLS:
                continue
            # Even with no layers in it: skrl does not translate `concatenate` inside a call.
            before, attribute = f"{name}_before_{i}", f"{name}_{kind}_{i}"
            containers.append(_piece(container, before, source, slice(start, i)))
            cells[attribute] = kind, keywords
            source, start = f"inputs[{_RECUR!r}]({attribute!r}, {before})", i + 1
            if activations[i]:
                source = f"nn.functional.{activations[i]}({source})"
        containers.append(_piece(container, name, source, slice(start, None)))
    return containers, cells


def _piece(container: dict[str, Any], name: str, source: str, part: slice) -> dict[str, Any]:
    lists = {key: container[key][part] for key in ("layers", "activations")}
    return {"name": name, "input": source, **lists}


def _add_cells(model: Any, cells: _Cells) -> None:
    """Like skrl's lazy layers, they take their input's size from a first pass."""

    def add(name: str, x: Tensor) -> Tensor:
        kind, keywords = cells[name]
        layer = CELLS[kind](x[0].numel(), **keywords, batch_first=True)
        model.add_module(name, layer.to(model.device))
        return torch.zeros(1, layer.proj_size or layer.hidden_size, device=model.device)

    inputs = {
        name: torch.zeros(1, compute_space_size(space, occupied_size=True), device=model.device)
        for name, space in calls.input_spaces(model).items()
        if space is not None
    }
    with torch.no_grad():
        model.to(model.device).compute(inputs | {_RECUR: add}, "policy")


def _bounded(space: Any, limit: float) -> Any:
    """Isaac Lab leaves most action spaces unbounded."""
    if not isinstance(space, gymnasium.spaces.Box):
        return space
    low = np.where(space.bounded_below, space.low, -limit).astype(np.float32)
    high = np.where(space.bounded_above, space.high, limit).astype(np.float32)
    return gymnasium.spaces.Box(low, high)


class _Recurrent(RecurrentMixin):
    """Comes before the generated class among the bases."""

    def compute(self, inputs: Inputs, role: str = "") -> tuple[Any, ...]:
        states: Inputs = {}

        def recur(name: str, x: Tensor) -> Tensor:
            y, outputs = self.recur(getattr(self, name), x.flatten(1), inputs, states)
            states.update(outputs)
            return y

        *results, outputs = super().compute(inputs | {_RECUR: recur}, role)  # type: ignore[misc]
        return *results, outputs | states
