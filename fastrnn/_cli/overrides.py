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
    """Sets a dotted key, and adds any section that is missing.

    A number selects a list's item, and `*` selects every section at its level, as in
    `models.*.network.0.layers`. A section that only shares a YAML anchor stays as it is.
    """
    cfg.update(_changed(cfg, key.split("."), 0, value))


def _changed(section: Any, names: list[str], depth: int, value: Any) -> Any:
    """Returns a copy of the section at that depth of the key, with the value in its place."""
    if depth == len(names):
        return value
    name, section = names[depth], {} if section is None else section
    refusal = f"cannot set {'.'.join(names)}, since {'.'.join(names[:depth])}"
    if isinstance(section, list):
        if not (name.isdecimal() and int(name) < len(section)):
            raise ValueError(f"{refusal} is a list: give a number from 0 to {len(section) - 1}")
        items = list(section)
        items[int(name)] = _changed(section[int(name)], names, depth + 1, value)
        return items
    if not isinstance(section, dict):
        raise ValueError(f"{refusal} is the value {section!r}")
    inner = [each for each in section if isinstance(section[each], dict)] if name == "*" else [name]
    if not inner:
        raise ValueError(f"{refusal} holds no sections")
    return section | {each: _changed(section.get(each), names, depth + 1, value) for each in inner}
