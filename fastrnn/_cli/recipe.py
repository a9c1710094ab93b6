"""Chooses a built-in recipe by the kinds of a task's spaces, and adapts it to a cell."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from gymnasium import spaces

from fastrnn._cli import RECIPES, images, observations

Change = tuple[str, Any]  # a dotted key and its value


def path_for(agent: str, task: Any) -> Path:
    """Returns the agent's recipe for a bare environment's kind, or else its general one."""
    special = RECIPES / f"{agent}-{_kind(task)}.yaml"
    return special if special.exists() else RECIPES / f"{agent}.yaml"


def _kind(task: Any) -> str:
    if isinstance(actions := task.action_space, spaces.Box):
        return "control" if actions.low.size > 1 else "one-action"
    seen = observations.contents(task.observation_space, has_mask=True).public
    return "control" if all(_is_measured(leaf.space) for leaf in seen) else "general"


def _is_measured(space: Any) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f" and not images.is_image(space)


def changes_for(cell: str | None, path: Path) -> Iterator[Change]:
    """Yields the changes that `cells.yaml` lists for the cell in the recipe at `path`."""
    if not (needs := _read(RECIPES / "cells.yaml")[path.stem].get(cell)):
        return
    yield from ((f"agent.{key}", value) for key, value in needs.get("agent", {}).items())
    for role, model in _read(path)["models"].items():
        for i, container in enumerate(model["network"] if isinstance(model, dict) else ()):
            for j, layer in enumerate(container["layers"]):
                if isinstance(layer, dict) and "lstm" in layer:
                    yield f"models.{role}.network.{i}.layers.{j}", {cell: needs["layer"]}


def _read(path: Path) -> Any:
    return yaml.safe_load(path.read_bytes())
