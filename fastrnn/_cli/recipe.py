"""Chooses a built-in recipe by the kinds of a task's spaces, and adapts it to a cell."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from gymnasium import spaces

from fastrnn._cli import RECIPES, images, observations

Change = tuple[str, Any]  # a dotted key and its value


def path_for(agent: str, task: Any) -> Path:
    """Returns the agent's recipe for a bare environment. Only PPO has more than one."""
    return RECIPES / (
        "ppo-control.yaml" if agent == "ppo" and _is_control(task) else f"{agent}.yaml"
    )


def _is_control(task: Any) -> bool:
    """Whether the actions are continuous, or the policy sees nothing but real measurements."""
    seen = (leaf.space for leaf in observations.contents(task.observation_space, True).public)
    return isinstance(task.action_space, spaces.Box) or all(
        isinstance(space, spaces.Box) and space.dtype.kind == "f" and not images.is_image(space)
        for space in seen
    )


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
