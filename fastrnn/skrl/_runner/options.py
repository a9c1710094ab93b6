"""Reads values as people type them in YAML. An error names `where`, the path of the key."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

# What these hold is text, however it looks.
TEXT = ("name", "input", "output", "directory", "experiment_name", "wandb_kwargs")
_COUNTS = ("rollouts", "learning_epochs", "mini_batches", "gradient_steps", "batch_size")
_SIZES = ("hidden_size", "num_layers", "sequence_length", *_COUNTS)
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def typed(value: Any) -> Any:
    """A copy without aliases, and with numbers for text such as `1e-3`, which YAML 1.1 leaves."""
    if isinstance(value, Mapping):
        return {key: item if key in TEXT else typed(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [typed(item) for item in value]
    if isinstance(value, str):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(value)
        return _WORDS.get(value.strip().lower(), value)
    return value


def refusal(where: str, expected: str, found: Any, advice: str = "") -> ValueError:
    return ValueError(f"{where}: expected {expected}, found {found!r}{advice and ': '}{advice}")


def section(where: str, value: Any, keys: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise refusal(where, "keys with values", value)
    for key in value:
        if keys is not None and key not in keys:
            raise refusal(where, f"keys among {sorted(keys)}", key)
    return value


def options(where: str, value: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are given, each of the same kind as its default."""
    found = {}
    for key, item in section(where, value, defaults).items():
        path = f"{where}.{key}"
        found[key] = size(path, item) if key in _SIZES else _like(path, item, defaults[key])
    return found


def choice(where: str, value: Any, allowed: Collection[str], context: str = "") -> str:
    """As `allowed` spells it, whatever its case."""
    for name in allowed:
        if isinstance(value, str) and value.strip().lower() == name.lower():
            return name
    raise refusal(where, f"one of {list(allowed)}{context}", value)


def size(where: str, value: Any) -> int:
    if not (_is_number(value) and value >= 1 and float(value).is_integer()):
        raise refusal(where, "a whole number of 1 or more", value)
    return int(value)


def _like(where: str, value: Any, default: Any) -> Any:
    if isinstance(default, bool):
        if value not in (True, False):
            raise refusal(where, "True or False", value)
        return bool(value)
    if _is_number(default):
        if isinstance(value, list):  # one for each network
            return [_like(where, item, default) for item in value]
        if not _is_number(value):
            raise refusal(where, "a number", value)
        return type(default)(value) if float(value).is_integer() else value
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)
