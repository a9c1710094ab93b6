"""Builds models with skrl's instantiators, and adds the layers that skrl lacks.

A container is an `nn.Sequential`, which cannot carry a state, but its input is any expression.
So a container is cut at each of our layers. `net`, with `[256, lstm: 128, 64]`, runs as

    net_before_1 = self.net_before_1_container(observations)
    net = self.net_container(inputs["run_layer"]("net_lstm_1", net_before_1))
"""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from skrl.models.torch import GaussianMixin
from skrl.utils.model_instantiators import torch as skrl_instantiators
from torch import Tensor, nn

from fastrnn.skrl._compat import api, private
from fastrnn.skrl._compat.hooks import Inputs
from fastrnn.skrl._models import calls, parts
from fastrnn.skrl._models.actions import ActionScale, ScaledActions, float32_bounds, with_limit
from fastrnn.skrl._models.masked import MaskedActions
from fastrnn.skrl._models.recurrent import RecurrentMixin
from fastrnn.skrl._models.shared import SharedTrunk
from fastrnn.skrl._models.squashed import SquashedGaussianMixin
from fastrnn.skrl._runner import networks
from fastrnn.skrl._runner.networks import Network

SQUASHED_GAUSSIAN = "SquashedGaussianMixin"
SQUASHED_DETERMINISTIC = "SquashedDeterministicMixin"
SHARED = "Shared"
CLASSES: dict[str, Callable[..., Any]] = {
    "GaussianMixin": skrl_instantiators.gaussian_model,
    SQUASHED_GAUSSIAN: skrl_instantiators.gaussian_model,
    "MultivariateGaussianMixin": skrl_instantiators.multivariate_gaussian_model,
    "CategoricalMixin": skrl_instantiators.categorical_model,
    "MultiCategoricalMixin": skrl_instantiators.multicategorical_model,
    "DeterministicMixin": skrl_instantiators.deterministic_model,
    SQUASHED_DETERMINISTIC: skrl_instantiators.deterministic_model,
}
SKRL_INSTANTIATORS = (*CLASSES.values(), skrl_instantiators.shared_model)
# The keys that our classes add to those of skrl's instantiator, with their defaults.
OWN_KEYS: dict[str, dict[str, Any]] = {
    SQUASHED_GAUSSIAN: {"action_limit": 1.0, "state_dependent_std": False},
    SQUASHED_DETERMINISTIC: {"action_limit": 1.0},
}
STARTS_AT_ZERO = "starts_at_zero"  # a key of PPO's value, which zeroes its last layer

_RUN_LAYER = "run_layer"
_Layers = dict[str, tuple[str, dict[str, Any]]]  # by attribute: the kind, and its keywords


def instantiate(
    kind: str, num_envs: int, sequence_length: int, scale: ActionScale | None, **arguments: Any
) -> Any:
    """Builds a model of `kind`, from the arguments of skrl's instantiator and a `role`."""
    own = {key: arguments.pop(key, default) for key, default in OWN_KEYS.get(kind, {}).items()}
    if scale:
        arguments["action_space"] = scale.network_space
    elif own and isinstance(arguments["action_space"], spaces.Box):
        arguments["action_space"] = with_limit(arguments["action_space"], own["action_limit"])
    if kind == SHARED:
        role, zeroed = arguments["roles"][0], arguments["parameters"][1].get(STARTS_AT_ZERO)
        network, layers = _cut(arguments["parameters"][0]["network"])
        arguments["parameters"] = [each | {"network": network} for each in arguments["parameters"]]
    else:
        role, zeroed = arguments.pop("role"), arguments.pop(STARTS_AT_ZERO, False)
        arguments["network"], layers = _cut(arguments["network"])

    try:
        if arguments.get("return_source"):
            return _from_skrl(kind, arguments)
        model = _from_skrl(kind, arguments)
        width = _add_layers(model, role, layers, double_head=own.get("state_dependent_std", False))
    except Exception as error:  # whatever an expression raises, or a layer's arguments
        space = textwrap.shorten(str(arguments["observation_space"]), 200)
        raise ValueError(
            f"models.{role}: expected a model that runs on the observations {space} and the "
            f"actions {arguments['action_space']}, found one that raises "
            f"{type(error).__name__}: {error}"
        ) from error
    if role == "policy" and width != model.num_actions:
        raise ValueError(
            f"models.policy.output: expected {model.num_actions} number(s) for the actions "
            f"{model.action_space}, found {width}: write ACTIONS"
        )

    mask = parts.mask_columns(model.observation_space) if role == "policy" else None
    model.__class__ = _with_mixins(kind, type(model), bool(scale), bool(mask))
    model._definition = kind, arguments, bool(scale), bool(mask)
    if mask:
        model.mask_columns = mask
    RecurrentMixin.__init__(model, num_envs, sequence_length)
    if zeroed and kind == SHARED:
        _zero_value(model, model.value_layer)
    elif zeroed:
        _zero_value(model, getattr(model, f"{arguments['network'][-1]['name']}_container")[-1])
    if kind == SQUASHED_GAUSSIAN:
        taken = inspect.signature(GaussianMixin.__init__).parameters
        SquashedGaussianMixin.__init__(model, **{k: v for k, v in arguments.items() if k in taken})
        model._initial_log_std = arguments.get("initial_log_std", 0.0)
    elif kind == SQUASHED_DETERMINISTIC:
        _SquashedDeterministic.__init__(model)
    if scale:
        model.action_scale, model.action_space = scale, scale.drawn_space
        model.gives_actions = role in ("policy", "target_policy")
        if model.gives_actions and not scale.network_space.bounded_below.any():
            private.stop_clipping(model)  # with nothing to clip to, skrl 2 would raise
    return model


def with_float32_spaces(instantiator: Callable[..., Any], **arguments: Any) -> Any:
    """Builds skrl's model on float32 spaces, since its layers take their dtype from a sample."""
    return instantiator(**{key: _in_float32(value) for key, value in arguments.items()})


def _in_float32(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _in_float32(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_in_float32, space))
    if isinstance(space, spaces.Box) and space.dtype == np.float64:
        return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
    return space


def _from_skrl(kind: str, arguments: dict[str, Any]) -> Any:
    return (skrl_instantiators.shared_model if kind == SHARED else CLASSES[kind])(**arguments)


def _with_mixins(kind: str, generated: type, scaled: bool, masked: bool) -> type:
    mixins: dict[str, list[type]] = {
        SHARED: [SharedTrunk],
        SQUASHED_GAUSSIAN: [_SquashedGaussian],
        SQUASHED_DETERMINISTIC: [_SquashedDeterministic],
    }
    optional = [ScaledActions] * scaled + [MaskedActions] * masked
    bases = *optional, *mixins.get(kind, []), _Generated, generated
    return type(generated.__name__, bases, {})


def _cut(network: Network) -> tuple[Network, _Layers]:
    """Splits a network into the containers that skrl builds, and the layers that we add."""
    containers, own_layers = [], {}
    for container in network:
        name, source = container["name"], container["input"]
        pending: list[tuple[Any, str | None]] = []  # skrl's layers since the last cut
        steps = zip(container["layers"], container["activations"], strict=True)
        for i, (layer, activation) in enumerate(steps):
            ((kind, keywords),) = layer.items()
            if kind not in networks.SKRL_LAYERS:
                # An empty container is kept too: skrl does not translate `concatenate` in a call.
                before, attribute = f"{name}_before_{i}", f"{name}_{kind}_{i}"
                containers.append(_container(before, source, pending))
                own_layers[attribute] = kind, keywords
                source = f"inputs[{_RUN_LAYER!r}]({attribute!r}, {before})"
            elif activation and activation not in networks.SKRL_ACTIVATIONS:
                containers.append(_container(f"{name}_{i}", source, [*pending, (layer, None)]))
                source = f"{name}_{i}"
            else:
                pending.append((layer, activation))
                continue
            source, pending = f"nn.functional.{activation}({source})" if activation else source, []
        containers.append(_container(name, source, pending))
    return containers, own_layers


def _container(name: str, source: str, steps: list[tuple[Any, str | None]]) -> dict[str, Any]:
    layers, activations = [step[0] for step in steps], [step[1] for step in steps]
    return {"name": name, "input": source, "layers": layers, "activations": activations}


def _add_layers(model: Any, role: str, layers: _Layers, double_head: bool) -> int:
    """Adds our layers, sized by a first pass through the model. Returns the output's width."""

    def add(name: str, x: Tensor) -> Tensor:
        kind, keywords = layers[name]
        if kind == networks.LAYER_NORM:
            model.add_module(name, nn.LayerNorm(list(x.shape[1:]), **keywords).to(model.device))
            return x
        layer = networks.RECURRENT_LAYERS[kind](x[0].numel(), **keywords, batch_first=True)
        model.add_module(name, layer.to(model.device))
        return torch.zeros(1, keywords.get("proj_size") or layer.hidden_size, device=model.device)

    if double_head:  # the means, and then the deviations
        [*model.modules()][-1].out_features *= 2
        model.log_std_parameter = None
    inputs = calls.zero_inputs(model, 1) | {_RUN_LAYER: add}
    with torch.no_grad():
        output, *_ = model.to(model.device).compute(inputs, role)
    return int(output.numel()) // (2 if double_head else 1)


def _zero_value(model: Any, head: nn.Module) -> None:
    """Zeroes a value's last layer, whose random offset could outweigh a sparse reward."""
    inputs = calls.zero_inputs(model, 1) | {"rnn": calls.zero_states(model, 1)}
    with torch.no_grad():
        model.compute(inputs, "value")  # a shared model's head has no size until then
        for weight in head.parameters():
            weight.zero_()


class _Generated(RecurrentMixin):
    """Runs our layers inside the `compute` that skrl generated. It precedes skrl's class."""

    _definition: tuple[str, dict[str, Any], bool, bool]

    def compute(self, inputs: Inputs, role: str = "") -> tuple[Any, ...]:
        states: Inputs = {}

        def run(name: str, x: Tensor) -> Any:
            layer = getattr(self, name)
            if isinstance(layer, nn.LayerNorm):
                return layer(x)
            y, outputs = self.recur(layer, x.flatten(1), inputs, states)
            states.update(outputs)
            return y

        *results, outputs = super().compute(inputs | {_RUN_LAYER: run}, role)  # type: ignore[misc]
        return *results, outputs | states

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Lets `pickle` and `deepcopy` rebuild the class, which has no name to be imported by."""
        return _empty_model, self._definition, self.__getstate__()


def _empty_model(
    kind: str, arguments: dict[str, Any], scaled: bool = False, masked: bool = False
) -> Any:
    """Makes a bare instance of a generated class. Pickled models refer to this by its name."""
    with torch.random.fork_rng(devices=[]):
        generated = type(_from_skrl(kind, arguments | {"device": "cpu"}))
    return object.__new__(_with_mixins(kind, generated, scaled, masked))


class _SquashedGaussian(SquashedGaussianMixin):
    def compute(self, inputs: Inputs, role: str = "") -> Any:
        results = super().compute(inputs, role)
        if self.log_std_parameter is not None:
            return results
        mean, log_std = results[0].chunk(2, dim=1)
        outputs = {key: value for key, value in results[-1].items() if key != "log_std"}
        return api.pack_gaussian(mean, log_std + self._initial_log_std, outputs)


class _SquashedDeterministic:
    """Sends the output through a tanh onto the bounds of the action space."""

    def __init__(self: Any) -> None:
        bounds = float32_bounds(self.action_space)
        self._low, self._high = (torch.tensor(bound, device=self.device) for bound in bounds)

    def compute(self, inputs: Inputs, role: str = "") -> tuple[Tensor, Inputs]:
        output, outputs = super().compute(inputs, role)  # type: ignore[misc]
        # (1 + tanh x) / 2 of the way up. `lerp` is exact at both ends, so no rounding passes them.
        return torch.lerp(self._low, self._high, (2 * output.float()).sigmoid()), outputs
