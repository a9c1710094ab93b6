"""Calls on a skrl model of any kind: mixin, hand-written, or not recurrent at all."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.hooks import Inputs, Result


def act(model: Any, inputs: Inputs, role: str) -> Result:
    # skrl gives a model every key, with None for what the environment does not show.
    return api.unpack(model.act(dict.fromkeys(api.OBSERVED) | inputs, role=role))


@contextlib.contextmanager
def in_training(model: Any) -> Iterator[Any]:
    """Hand-written models take sequences only in this mode."""
    before = model.training
    try:
        yield model.train()
    finally:
        model.train(before)


def input_spaces(model: Any) -> dict[str, Any]:
    """By the names of the model's inputs, with None for one that it lacks."""
    seen = {name: getattr(model, space) for name, (space, _) in api.OBSERVED.items()}
    return seen | {"taken_actions": model.action_space}


def zero_states(model: Any, rows: int | None = None) -> list[Tensor]:
    """Each is `[layers, rows, H]`; by default, with the rows that the model specifies."""
    sizes = model.get_specification().get("rnn", {}).get("sizes", [])
    return [
        torch.zeros(layers, rows or specified, hidden, device=model.device)
        for layers, specified, hidden in sizes
    ]


def sequence_length(models: dict[str, Any]) -> int:
    """The one that all the recurrent models among them have."""
    specifications = {role: m.get_specification().get("rnn", {}) for role, m in models.items()}
    lengths = {
        role: rnn.get("sequence_length", 1)
        for role, rnn in specifications.items()
        if rnn.get("sizes")
    }
    if len(set(lengths.values())) > 1:
        raise ValueError(f"expected one sequence_length for all models, found {lengths}")
    return int(next(iter(lengths.values()), 1))


def likeliest(scores: Tensor, space: Any) -> Tensor:
    """Picks the best action by a categorical policy's scores, in each part of a MultiDiscrete."""
    parts = scores.split(space.nvec.tolist(), dim=1) if hasattr(space, "nvec") else [scores]
    return torch.stack([part.argmax(dim=1) for part in parts], dim=1)


def flags(terminated: Tensor, truncated: Tensor) -> Inputs:
    """For training. Models written after skrl's examples reset on `terminated` alone."""
    return {"terminated": terminated | truncated, "truncated": truncated}


def check_unclipped(model: Any, role: str) -> None:
    if getattr(model, "_d_clip_actions", False):
        raise ValueError(
            f"expected clip_actions=False on the {role} model, found True, which would clip each "
            "value to the action space: change it in DeterministicMixin.__init__"
        )
