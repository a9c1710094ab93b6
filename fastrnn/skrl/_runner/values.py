"""Reads values as people type them in YAML. An error names `where`, the path of the key."""

import contextlib
import difflib
import inspect
import math
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

REQUIRED = inspect.Parameter.empty  # the default of a key that has none


class Range(NamedTuple):
    least: float = -math.inf
    most: float = math.inf
    whole: bool = False

    def __str__(self) -> str:
        least = f" of {self.least:,} or more" if self.least > -math.inf else ""
        most = f", and at most {self.most:,}" if self.most < math.inf else ""
        return f"a {'whole ' if self.whole else ''}number{least}{most}"


# These limits lie far above what agents use, and stop a slip before it fills the memory.
WIDTH = Range(1, 65_536, whole=True)
HIDDEN_SIZE = Range(1, 16_384, whole=True)
MOST_TRANSITIONS = 10**9
_MOST_STEPS = 10**6

_RANGES = {
    key: limits
    for limits, keys in {
        HIDDEN_SIZE: "hidden_size",
        Range(1, 64, whole=True): "num_layers",
        Range(1, _MOST_STEPS, whole=True): "rollouts sequence_length learning_epochs mini_batches "
        "gradient_steps batch_size policy_delay",
        Range(0, _MOST_STEPS, whole=True): "burn_in",
        Range(0, whole=True): "timesteps proj_size",
        Range(0, 2**32 - 1, whole=True): "seed",
        Range(0, 1): "discount_factor lambda gae_lambda polyak dropout learning_rate "
        "actor_learning_rate critic_learning_rate entropy_learning_rate",
        Range(0): "ratio_clip value_loss_scale initial_entropy_value smooth_regularization_clip "
        "std sigma eps",
        Range(): "target_entropy write_interval checkpoint_interval mean theta base_scale",
    }.items()
    for key in keys.split()
}
_FLAGS = ("cuda_graph", "disable_progressbar")  # whose default need not be True or False
_TEXT = ("class", "directory", "experiment_name", "export_directory", "environment_info")
# What these hold stays as it was typed, even if it looks like a number.
VERBATIM = ("name", "input", "output", "wandb_kwargs", *_TEXT[1:])
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def parsed(value: Any) -> Any:
    """A copy without aliases, and with numbers for text such as `1e-3`, which YAML 1.1 leaves."""
    if isinstance(value, Mapping):
        return {key: item if key in VERBATIM else parsed(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [parsed(item) for item in value]
    if isinstance(value, str):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(value)
        return _WORDS.get(value.strip().lower(), value)
    return value


def invalid(where: str, expected: str, found: Any, advice: str = "") -> ValueError:
    return ValueError(f"{where}: expected {expected}, found {found!r}{advice and ': '}{advice}")


def closest(word: Any, allowed: Collection[str]) -> str | None:
    """The one that `word` may be a misspelling of."""
    names = {name.lower(): name for name in allowed}
    matches = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.75)
    return names[matches[0]] if matches else None


def mapping(where: str, value: Any, keys: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise invalid(where, "keys with values", value)
    for key in value:
        if keys is not None and key not in keys:
            raise invalid(where, f"keys among {sorted(keys)}", key, _suggestion(key, keys))
    return value


def section(where: str, value: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that are given, each with a value in its range, or of its default's kind."""
    given = mapping(where, value, defaults)
    missing = {key: None for key, default in defaults.items() if default is REQUIRED}
    return {
        key: read(f"{where}.{key}", item, defaults[key]) for key, item in (missing | given).items()
    }


def read(where: str, value: Any, default: Any) -> Any:
    key = where.rpartition(".")[2]
    if value is default or (isinstance(value, str) and value.lower() == default == "auto"):
        return default
    if isinstance(default, bool) or key in _FLAGS:
        if value not in (True, False) and not (value is None and key == "disable_progressbar"):
            raise invalid(where, f"True or False{', or auto' if default == 'auto' else ''}", value)
        return value if value is None else bool(value)
    if key == "learning_rate" and isinstance(value, list):  # one for each optimizer
        return [read(where, item, default) for item in value]
    if key in _RANGES or _is_number(default):
        value = number(where, value, _RANGES.get(key, Range()))
        return type(default)(value) if _is_number(default) and value % 1 == 0 else value
    if key in _TEXT and not isinstance(value, (str, os.PathLike, type(None))):
        raise invalid(where, "text", value, "put it in quotes")
    if value is None and default is REQUIRED:
        raise invalid(where, "a value", value)
    return value


def number(where: str, value: Any, limits: Range) -> Any:
    if not (_is_number(value) and limits.least <= value <= limits.most):
        raise invalid(where, str(limits), value)
    if limits.whole and value % 1 != 0:
        raise invalid(where, str(limits), value)
    return int(value) if limits.whole else value


def choice(where: str, value: Any, allowed: Collection[str], advice: str = "") -> str:
    """As `allowed` spells it, whatever its case."""
    for name in allowed:
        if isinstance(value, str) and value.strip().lower() == name.lower():
            return name
    raise invalid(where, f"one of {list(allowed)}", value, advice or _suggestion(value, allowed))


def keywords(function: Callable[..., Any], without: Collection[str] = ()) -> dict[str, Any]:
    """The keys of a section that is passed to `function`, with their defaults."""
    return {
        name: each.default
        for name, each in inspect.signature(function).parameters.items()
        if name not in without and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def _suggestion(word: Any, allowed: Collection[str]) -> str:
    match = closest(word, allowed)
    return f"did you mean {match!r}?" if match else ""


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
