"""Checks a model's `network`, and spells out its layers with one activation for each."""

import ast
import re
from typing import Any

import fastrnn
from fastrnn._cells import CELLS
from fastrnn.skrl._runner import values
from fastrnn.skrl._runner.values import invalid

Network = list[dict[str, Any]]

RECURRENT_LAYERS = {cell.module.lower(): getattr(fastrnn, cell.module) for cell in CELLS.values()}
RECURRENT_LAYERS |= {"mingru": fastrnn.MinGRU, "lru": fastrnn.LRU}
LAYER_NORM = "layer_norm"
SKRL_LAYERS = ("linear", "conv2d", "flatten")
# skrl silently leaves out any other activation.
SKRL_ACTIVATIONS = (
    *("elu", "leaky_relu", "relu", "selu", "sigmoid"),
    *("softmax", "softplus", "softsign", "tanh"),
)
_LAYERS = (*SKRL_LAYERS, LAYER_NORM, *RECURRENT_LAYERS)
_ACTIVATIONS = (*SKRL_ACTIVATIONS, "silu")

_CONTAINER_KEYS = ("name", "input", "layers", "activations", "type", "num_layers")
_COMMON_KEYS = {"hidden_size": values.REQUIRED, "num_layers": 1, "backend": "auto"}
_TORCH_KEYS = _COMMON_KEYS | {"bias": True, "dropout": 0.0, "bidirectional": False}
# The keys of each recurrent layer, with their defaults.
RECURRENT_KEYS: dict[str, dict[str, Any]] = {
    "lstm": _TORCH_KEYS | {"proj_size": 0},
    "gru": _TORCH_KEYS,
    "rnn": _TORCH_KEYS | {"nonlinearity": "tanh"},
    "mingru": _COMMON_KEYS,
    "lru": _COMMON_KEYS,
}
_RECURRENT_RANGES = {"hidden_size": values.HIDDEN_SIZE, "num_layers": values.NUM_LAYERS}
_LAYER_NORM_KEYS = {"eps": 1e-5, "elementwise_affine": True, "bias": True}
_WIDTH_KEYS = ("out_features", "out_channels", "features")
# skrl's tokens, and the variables that it turns them into.
_TOKEN = re.compile(
    r"(OBSERVATIONS|STATES)(_ACTIONS)?|ACTIONS|ONE|(OBSERVATION|STATE|ACTION)_SPACE"
    r"|observations|states|taken_actions|inputs"
)


def read(where: str, network: Any) -> Network:
    """Checks a network. Each layer comes out as `{kind: arguments}`, with keywords for ours."""
    if not isinstance(network, list) or not network:
        raise invalid(where, "a list of containers", network)
    containers: Network = []
    for i, container in enumerate(network):
        containers.append(_container(f"{where}[{i}]", container, [c["name"] for c in containers]))
    return containers


def expression(where: str, source: Any, names: list[str]) -> str:
    """Checks an input or an output, which may read skrl's tokens and the containers in `names`."""
    expected = f"an expression of OBSERVATIONS, STATES, ACTIONS, ONE or the containers {names}"
    try:
        nodes = list(ast.walk(ast.parse(source.strip(), mode="eval")))
    except (AttributeError, SyntaxError, RecursionError, MemoryError):
        raise invalid(where, expected, source) from None
    # Python itself checks the names of functions, modules and comprehensions' variables.
    others = [node.func for node in nodes if isinstance(node, ast.Call)]
    others += [node.value for node in nodes if isinstance(node, ast.Attribute)]
    used = [node for node in nodes if isinstance(node, ast.Name) and node not in others]
    known = names + [node.id for node in used if isinstance(node.ctx, ast.Store)]
    for node in used:
        if node.id not in known and not _TOKEN.fullmatch(node.id):
            raise invalid(where, expected, node.id)
    return str(source.strip())


def _container(where: str, container: Any, earlier: list[str]) -> dict[str, Any]:
    values.mapping(where, container, _CONTAINER_KEYS)
    name, layers = container.get("name"), container.get("layers")
    taken = [*earlier, "inputs", "self"]
    if not (isinstance(name, str) and name.isidentifier()) or name in taken:
        raise invalid(f"{where}.name", f"a Python identifier other than {taken}", name)
    source = expression(f"{where}.input", container.get("input"), earlier)
    if not isinstance(layers, list):
        raise invalid(f"{where}.layers", "a list such as [256, lstm: 128]", layers)
    if "type" in container or "num_layers" in container:
        layers = _sizes_as_recurrent_layers(where, container)
    layers = [_layer(f"{where}.layers[{i}]", layer) for i, layer in enumerate(layers)]
    activations = _activations(f"{where}.activations", container.get("activations"), layers)
    return {"name": name, "input": source, "layers": layers, "activations": activations}


def _sizes_as_recurrent_layers(where: str, container: dict[str, Any]) -> list[Any]:
    """Reads `type: GRU`, `num_layers: 1` and `layers: [64]`, as Isaac Lab's drone tasks write."""
    kind = values.choice(f"{where}.type", container.get("type"), RECURRENT_LAYERS)
    count = values.number(f"{where}.num_layers", container.get("num_layers", 1), values.NUM_LAYERS)
    layers = container["layers"]
    if not any(isinstance(layer, (int, float)) for layer in layers):
        raise invalid(f"{where}.layers", f"the size of its {kind}, such as [64]", layers)
    return [{kind: [x, count]} if isinstance(x, (int, float)) else x for x in layers]


def _layer(where: str, layer: Any) -> dict[str, Any]:
    if isinstance(layer, str) and layer.strip().lower() in ("flatten", LAYER_NORM):
        layer = {layer: {}}
    if isinstance(layer, (int, float)):
        return {"linear": values.number(where, layer, values.WIDTH)}
    if not isinstance(layer, dict) or len(layer) != 1:
        expected = "a size, flatten, layer_norm, or one key and its value such as `lstm: 256`"
        raise invalid(where, expected, layer)
    ((key, arguments),) = layer.items()
    kind = values.choice(where, key, _LAYERS)
    where = f"{where}.{kind}"
    if kind in RECURRENT_LAYERS:
        return {kind: _recurrent_keywords(where, kind, arguments)}
    if kind == LAYER_NORM:
        if not isinstance(arguments, (dict, type(None))):
            advice = "it takes its input's size, so write `layer_norm` alone"
            raise invalid(where, f"keys among {sorted(_LAYER_NORM_KEYS)}", arguments, advice)
        return {kind: values.section(where, arguments or {}, _LAYER_NORM_KEYS, eps=values.Range(0))}
    if kind == "flatten":
        return {kind: arguments or {}}
    return {kind: _with_width(where, arguments)}


def _with_width(where: str, arguments: Any) -> Any:
    """Checks a dense layer's or a convolution's width, unless it is a name such as ACTIONS."""
    if isinstance(arguments, dict):
        return {
            key: _with_width(f"{where}.{key}", value) if key in _WIDTH_KEYS else value
            for key, value in arguments.items()
        }
    if isinstance(arguments, list) and arguments:
        return [_with_width(where, arguments[0]), *arguments[1:]]
    if isinstance(arguments, str):
        return arguments
    return values.number(where, arguments, values.WIDTH)


def _recurrent_keywords(where: str, kind: str, arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, list) and len(arguments) in (1, 2):
        arguments = dict(zip(("hidden_size", "num_layers"), arguments, strict=False))
    if not isinstance(arguments, dict):
        arguments = {"hidden_size": values.number(where, arguments, values.HIDDEN_SIZE)}
    defaults = RECURRENT_KEYS[kind]
    keywords = defaults | values.section(where, arguments, defaults, **_RECURRENT_RANGES)
    if keywords.get("bidirectional"):
        reason = "an agent acts one step at a time, and cannot see the steps to come"
        raise invalid(f"{where}.bidirectional", "False", True, reason)
    if "nonlinearity" in keywords:
        given = keywords["nonlinearity"]
        keywords["nonlinearity"] = values.choice(f"{where}.nonlinearity", given, ("tanh", "relu"))
    try:
        RECURRENT_LAYERS[kind](1, **keywords, device="meta")  # for the layer's own checks
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from None
    return keywords


def _activations(where: str, given: Any, layers: list[dict[str, Any]]) -> list[str | None]:
    if not isinstance(given, list) or (len(given) <= 1 and len(given) != len(layers)):
        single = given[0] if isinstance(given, list) and given else given
        given = [single if layer.keys() & SKRL_LAYERS else None for layer in layers]
    if len(given) != len(layers):
        expected = f"one activation, or {len(layers)}: one for each layer, with null for none"
        raise invalid(where, expected, given)
    names = [values.choice(where, name, _ACTIVATIONS) if name else None for name in given]
    # As in skrl, no activation follows a flatten.
    return [None if "flatten" in layer else name for layer, name in zip(layers, names, strict=True)]
