"""Reads a configuration from its file. An error names the file, and the line."""

import os
from pathlib import Path
from typing import Any

import yaml

from fastrnn.skrl._runner import values


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently take the last value."""

    def construct_decimal(self, node: Any) -> Any:
        """Reads 0100 as a hundred and leaves 1:30 as text, as YAML 1.2 does."""
        if ":" in (text := node.value.replace("_", "")):
            return node.value
        return int(text) if text.lstrip("+-").isdigit() else self.construct_yaml_int(node)

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    problem = f"the key {key.value!r} is also on line {lines[key.value]}: keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return node


# A date can only be a name here.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    with Path(path).open("rb") as file:  # PyYAML tells UTF-16 from UTF-8 by itself
        data = file.read(values.MOST_CHARACTERS + 1)
    if len(data) > values.MOST_CHARACTERS:
        raise ValueError(f"{path}: expected at most {values.MOST_CHARACTERS:,} bytes, found more")
    cfg = _parse(str(path), data)
    if not isinstance(cfg, dict):
        found = "an empty file" if cfg is None else f"a {type(cfg).__name__}"
        raise ValueError(f"{path}: expected keys such as models, agent and trainer, found {found}")
    return cfg


def load_value(where: str, text: str) -> Any:
    """Reads one value from a command line.

    A list, a mapping or quoted text is YAML. In any other text, such signs as `#` and `:` are text.
    """
    if text.startswith(("[", "{", "'", '"')):
        return _parse(where, text.encode(errors="surrogateescape"))
    loader = _Loader("")
    tag = loader.resolve(yaml.ScalarNode, text, (True, False))
    is_known = tag in loader.yaml_constructors
    return loader.construct_object(yaml.ScalarNode(tag, text)) if is_known else text


def _parse(where: str, data: bytes) -> Any:
    try:
        root = (loader := _Loader(data)).get_single_node()
        values.check_size(where, root, _members)  # before merge keys copy what they refer to
        return root and loader.construct_document(root)
    except RecursionError:
        raise values.too_deep(where) from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{where}, {_describe(error)}") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(
            f"{where}: expected text in UTF-8, found otherwise at position {error.position} "
            f"({error.reason}): save the file as UTF-8"
        ) from None


def _members(node: Any) -> Any:
    if isinstance(node, yaml.MappingNode):
        return [each for pair in node.value for each in pair]
    return node.value if node else ()


def _describe(error: Any) -> str:
    mark, start = error.problem_mark, error.context_mark
    problem = "found a tab: use spaces" if "'\\t'" in error.problem else error.problem
    if "\xa0" in (before := mark.buffer[: mark.pointer]):  # as web pages have; YAML reads on
        line = before.partition("\xa0")[0].count("\n") + 1
        problem += f"; line {line} has a no-break space, which YAML does not take for a space"
    context = f" ({error.context} from line {start.line + 1})" if start and error.context else ""
    return f"line {mark.line + 1}, column {mark.column + 1}: {problem}{context}"
