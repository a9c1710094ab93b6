"""Overrides the keys of a configuration by their dotted names, as `--set` does."""

from typing import Any

from fastrnn.skrl._runner import values, yaml_file


def read(text: str) -> tuple[str, Any]:
    """Splits `KEY=VALUE`. The value is a YAML scalar, list or mapping, on one line."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and value and all(key.split("."))):
        raise values.invalid("--set", "KEY=VALUE, such as agent.discount_factor=0.99", text)
    return key, yaml_file.load_value(f"--set {key}", value)


def set_key(cfg: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key, and adds any section that is missing. A number selects a list's item.

    Each section on the way is copied first, so one that shares its YAML anchor stays as it is.
    """
    section: Any = cfg
    names = key.split(".")
    for depth, name in enumerate(names):
        where, index = ".".join(names[:depth]), _index(name, section)
        if index is None:
            found = "a list: give an item's number, from 0 to " if isinstance(section, list) else ""
            found += str(len(section) - 1) if found else f"the value {section!r}"
            raise ValueError(f"cannot set {key}, since {where} is {found}")
        if depth == len(names) - 1:
            section[index] = value
        else:
            inner = section.get(index) if isinstance(section, dict) else section[index]
            inner = inner.copy() if isinstance(inner, (dict, list)) else inner
            section[index] = {} if inner is None else inner
            section = section[index]


def _index(name: str, section: Any) -> str | int | None:
    if isinstance(section, list):
        return int(name) if name.isdecimal() and int(name) < len(section) else None
    return name if isinstance(section, dict) else None
