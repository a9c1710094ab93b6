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


# These limits lie far above what agents use, and catch a typo before it fills the memory.
WIDTH = Range(1, 65_536, whole=True)
HIDDEN_SIZE = Range(1, 16_384, whole=True)
NUM_LAYERS = Range(1, 64, whole=True)
MOST_TRANSITIONS = 10**9
MOST_CHARACTERS, MOST_LEVELS = 250_000, 32  # of a configuration, with its aliases written out

SEED, SHARE = Range(0, 2**32 - 1, whole=True), Range(0, 1)
# These keys hold names and expressions, which stay as typed even if they look like numbers.
_VERBATIM = (
    *("name", "input", "output", "wandb_kwargs", "environment_info"),
    *("directory", "experiment_name", "export_directory"),
)
_LONGEST_QUOTE = 200  # characters, of a value in an error
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def _members(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    return value if isinstance(value, (list, tuple, str)) else ()


def check_size(where: str, root: Any, members: Callable[[Any], Any] = _members) -> None:
    """Refuses what is too large or too deep to read. `members` gives a list, or a leaf's text."""
    pending, size = [(root, 1)], 0
    while pending and size <= MOST_CHARACTERS:
        value, level = pending.pop()
        if level > MOST_LEVELS:
            raise too_deep(where)
        size += len(inside := members(value))
        pending += [] if isinstance(inside, str) else [(each, level + 1) for each in inside]
    if size > MOST_CHARACTERS:
        raise ValueError(
            f"{where}: expected at most {MOST_CHARACTERS:,} characters and values, with the "
            "aliases written out, found more: shorten it, or nest fewer aliases"
        )


def too_deep(where: str) -> ValueError:
    return ValueError(
        f"{where}: expected at most {MOST_LEVELS} levels of nesting, found more: flatten it, or "
        "remove an alias that stands inside its own anchor"
    )


def parsed(value: Any) -> Any:
    """Copies a value without its aliases, and turns text such as `1e-3` into numbers."""
    if isinstance(value, Mapping):
        return {key: item if key in _VERBATIM else parsed(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [parsed(item) for item in value]
    if isinstance(value, str):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(value)
        return _WORDS.get(value.strip().lower(), value)
    return value


def invalid(where: str, expected: str, found: Any, advice: str = "") -> ValueError:
    shown = text if len(text := repr(found)) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
    return ValueError(f"{where}: expected {expected}, found {shown}{advice and ': '}{advice}")


def idle(where: str, reason: str) -> ValueError:
    return ValueError(f"{where} would have no effect, since {reason}: remove it")


def closest(word: Any, allowed: Collection[str]) -> str | None:
    """Returns the allowed word that `word` may be a misspelling of."""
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


def section(where: str, value: Any, defaults: Mapping[str, Any], **ranges: Range) -> dict[str, Any]:
    """Checks that each given key has a value in its range, or of its default's kind."""
    missing = {key: None for key, default in defaults.items() if default is REQUIRED}
    given = missing | mapping(where, value, defaults)
    return {
        key: read(f"{where}.{key}", given[key], defaults[key], ranges.get(key)) for key in given
    }


def read(where: str, value: Any, default: Any, limits: Range | None = None) -> Any:
    if value is default or (isinstance(value, str) and value.lower() == default == "auto"):
        return default
    if isinstance(default, bool):
        if value not in (True, False):
            raise invalid(where, "True or False", value)
        return bool(value)
    if limits or _is_number(default):
        value = number(where, value, limits or Range())
        return type(default)(value) if _is_number(default) and value % 1 == 0 else value
    if default == "" and not isinstance(value, (str, os.PathLike, type(None))):
        raise invalid(where, "text", value, "put it in quotes")
    if value is None and default is REQUIRED:
        raise invalid(where, "a value", value)
    return value


def number(where: str, value: Any, limits: Range) -> Any:
    within = _is_number(value) and limits.least <= value <= limits.most
    if not within or (limits.whole and value % 1 != 0):
        raise invalid(where, str(limits), value)
    return int(value) if limits.whole else value


def choice(where: str, value: Any, allowed: Collection[str], advice: str = "") -> str:
    """Returns the word in `allowed` that the value spells, in any case."""
    for name in allowed:
        if isinstance(value, str) and value.strip().lower() == name.lower():
            return name
    raise invalid(where, f"one of {list(allowed)}", value, advice or _suggestion(value, allowed))


def keywords(function: Callable[..., Any], without: Collection[str] = ()) -> dict[str, Any]:
    """Returns the keys of a section that is passed to `function`, with their defaults."""
    return {
        name: each.default
        for name, each in inspect.signature(function).parameters.items()
        if name not in without and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def _suggestion(word: Any, allowed: Collection[str]) -> str:
    match = closest(word, allowed)
    return f"did you mean {match!r}?" if match else ""


def _is_number(value: Any) -> bool:
    too_large = isinstance(value, int) and value.bit_length() > 64
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and not too_large
