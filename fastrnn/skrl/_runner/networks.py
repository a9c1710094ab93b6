"""Checks a model's `network`, and spells out its layers with one activation for each."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from fastrnn.modules import GRU, LSTM
from fastrnn.skrl._runner import options as _options
from fastrnn.skrl._runner.options import refusal

CELLS = {"lstm": LSTM, "gru": GRU}
Network = list[dict[str, Any]]

_CELL_OPTIONS: dict[str, Any] = {
    "hidden_size": None,
    "num_layers": 1,
    "bias": True,
    "dropout": 0.0,
    "bidirectional": False,
    "backend": "auto",
}
_LAYERS = ("linear", "conv2d", "flatten", *CELLS)
_WIDTHS = ("out_features", "out_channels", "features")
# skrl's, and the variables that it turns them into.
_TOKEN = re.compile(
    r"(OBSERVATIONS|STATES)(_ACTIONS)?|ACTIONS|ONE|(OBSERVATION|STATE|ACTION)_SPACE"
    r"|observations|states|taken_actions|inputs"
)
# skrl's. It would silently leave out any other.
_ACTIVATIONS = (
    *("elu", "leaky_relu", "relu", "selu", "sigmoid"),
    *("softmax", "softplus", "softsign", "tanh"),
)


def mentions_a_cell(definition: Any) -> bool:
    """Anywhere, and mistyped too: skrl would silently take the text `lstm:256` for a flatten."""
    if isinstance(definition, Mapping):
        definition = [item for item in definition.items() if item[0] not in _options.TEXT]
    if isinstance(definition, (list, tuple)):
        return any(map(mentions_a_cell, definition))
    return isinstance(definition, str) and bool(re.match(r"\s*(lstm|gru)\b", definition, re.I))


def read(where: str, network: Any) -> Network:
    """Each layer comes out as `{kind: arguments}`, and a recurrent one's are its keywords."""
    if not isinstance(network, list) or not network:
        raise refusal(where, "a list of containers", network)
    containers: Network = []
    for i, container in enumerate(network):
        containers.append(_container(f"{where}[{i}]", container, [c["name"] for c in containers]))
    return containers


def expression(where: str, source: Any, names: list[str]) -> str:
    """An input or an output, which may read skrl's tokens and the containers in `names`."""
    expected = f"an expression of OBSERVATIONS, STATES, ACTIONS, ONE or the containers {names}"
    try:
        nodes = list(ast.walk(ast.parse(source.strip(), mode="eval")))
    except (AttributeError, SyntaxError):
        raise refusal(where, expected, source) from None
    # Functions, modules and the variables of comprehensions are Python's business.
    others = [node.func for node in nodes if isinstance(node, ast.Call)]
    others += [node.value for node in nodes if isinstance(node, ast.Attribute)]
    used = [node for node in nodes if isinstance(node, ast.Name) and node not in others]
    known = names + [node.id for node in used if isinstance(node.ctx, ast.Store)]
    for node in used:
        if node.id not in known and not _TOKEN.fullmatch(node.id):
            raise refusal(where, expected, node.id)
    return str(source.strip())


def _container(where: str, container: Any, earlier: list[str]) -> dict[str, Any]:
    _options.section(where, container, ("name", "input", "layers", "activations"))
    name, layers = container.get("name"), container.get("layers")
    taken = [*earlier, "inputs", "self"]
    if not (isinstance(name, str) and name.isidentifier()) or name in taken:
        raise refusal(f"{where}.name", f"a Python identifier other than {taken}", name)
    source = expression(f"{where}.input", container.get("input"), earlier)
    if not isinstance(layers, list):
        raise refusal(f"{where}.layers", "a list such as [256, lstm: 128]", layers)
    layers = [_layer(f"{where}.layers[{i}]", layer) for i, layer in enumerate(layers)]
    activations = _activations(f"{where}.activations", container.get("activations"), layers)
    return {"name": name, "input": source, "layers": layers, "activations": activations}


def _layer(where: str, layer: Any) -> dict[str, Any]:
    if isinstance(layer, str) and layer.strip().lower() == "flatten":
        return {"flatten": {}}
    if isinstance(layer, (int, float)):
        return {"linear": _options.size(where, layer)}
    if not isinstance(layer, dict) or len(layer) != 1:
        raise refusal(where, "a size, flatten, or one key and its value such as `lstm: 256`", layer)
    ((key, arguments),) = layer.items()
    kind = _options.choice(where, key, _LAYERS)
    where = f"{where}.{kind}"
    if kind in CELLS:
        return {kind: _cell(where, kind, arguments)}
    if kind != "flatten":
        arguments = _with_width(where, arguments)
    return {kind: arguments}


def _with_width(where: str, arguments: Any) -> Any:
    """Checks a dense layer's or a convolution's, unless it is a name such as ACTIONS."""
    if isinstance(arguments, dict):
        return {
            key: _with_width(f"{where}.{key}", value) if key in _WIDTHS else value
            for key, value in arguments.items()
        }
    if isinstance(arguments, list) and arguments:
        return [_with_width(where, arguments[0]), *arguments[1:]]
    return arguments if isinstance(arguments, str) else _options.size(where, arguments)


def _cell(where: str, kind: str, arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, list) and len(arguments) in (1, 2):
        arguments = dict(zip(("hidden_size", "num_layers"), arguments, strict=False))
    if not isinstance(arguments, dict):
        arguments = {"hidden_size": _options.size(where, arguments)}
    allowed = _CELL_OPTIONS | ({"proj_size": 0} if kind == "lstm" else {})
    keywords = _options.options(where, allowed | arguments, allowed)
    if keywords["bidirectional"]:
        reason = "an agent acts one step at a time, and cannot see the steps to come"
        raise refusal(f"{where}.bidirectional", "False", True, reason)
    try:
        CELLS[kind](1, **keywords, device="meta")  # for the layer's own checks
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from None
    return keywords


def _activations(where: str, given: Any, layers: list[dict[str, Any]]) -> list[str | None]:
    if not isinstance(given, list) or (len(given) <= 1 and len(given) != len(layers)):
        single = given[0] if isinstance(given, list) and given else given
        given = [None if mentions_a_cell(layer) else single for layer in layers]
    if len(given) != len(layers):
        expected = f"one activation, or {len(layers)}: one for each layer, with null for none"
        raise refusal(where, expected, given)
    return [_options.choice(where, name, _ACTIVATIONS) if name else None for name in given]
