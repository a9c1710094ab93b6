"""Calls a skrl model of any kind: mixin, hand-written, or not recurrent at all."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from skrl.utils.spaces.torch import compute_space_size
from torch import Tensor

from fastrnn.skrl._compat import api, private
from fastrnn.skrl._compat.hooks import Inputs, Result
from fastrnn.skrl._models.actions import ActionBounds
from fastrnn.skrl._models.masked import likeliest


def act(model: Any, inputs: Inputs, role: str, states: list[Tensor] | None = None) -> Result:
    # skrl gives a model every key, with None for what the environment does not show.
    inputs = dict.fromkeys(api.OBSERVED) | inputs
    if states:  # a copy, which the model may change
        inputs["rnn"] = copy.copy(states)
    return api.unpack(model.act(inputs, role=role))


@contextlib.contextmanager
def in_training(model: Any) -> Iterator[Any]:
    """Puts the model in training mode, which a hand-written model needs to take sequences."""
    before = model.training
    try:
        yield model.train()
    finally:
        model.train(before)


def input_spaces(model: Any) -> dict[str, Any]:
    """Returns the space of each of the model's inputs, with None for one that it lacks."""
    seen = {name: getattr(model, space) for name, (space, _) in api.OBSERVED.items()}
    return seen | {"taken_actions": model.action_space}


def zero_inputs(model: Any, *shape: int) -> Inputs:
    """Makes zeros `[*shape, width]` for each input that the model has a space for."""
    spaces = {name: space for name, space in input_spaces(model).items() if space is not None}
    widths = {name: compute_space_size(space, occupied_size=True) for name, space in spaces.items()}
    return {name: torch.zeros(*shape, width, device=model.device) for name, width in widths.items()}


def zero_states(model: Any, rows: int | None = None) -> list[Tensor]:
    """Makes zero states `[layers, rows, H]`; by default, with the rows that the model specifies."""
    sizes = model.get_specification().get("rnn", {}).get("sizes", [])
    return [
        torch.zeros(layers, rows or specified, hidden, device=model.device)
        for layers, specified, hidden in sizes
    ]


def sequence_length(models: dict[str, Any]) -> int:
    """Returns the sequence length that all the recurrent models share."""
    specifications = {role: m.get_specification().get("rnn", {}) for role, m in models.items()}
    lengths = {
        role: rnn.get("sequence_length", 1)
        for role, rnn in specifications.items()
        if rnn.get("sizes")
    }
    if len(set(lengths.values())) > 1:
        raise ValueError(f"expected one sequence_length for all models, found {lengths}")
    return int(next(iter(lengths.values()), 1))


def best_actions(policy: Any, actions: Tensor, outputs: Inputs) -> Tensor:
    """Returns the mean or likeliest actions, from the results of a policy's call."""
    if "mean_actions" in outputs:
        mean: Tensor = outputs["mean_actions"]
        clips = private.clips_samples(policy)  # but not its mean
        return ActionBounds(policy.action_space, mean.device)(mean) if clips else mean
    if "net_output" not in outputs:
        return actions
    return likeliest(outputs["net_output"], policy.action_space)


def flags(forget: Tensor, truncated: Tensor) -> Inputs:
    """Names a sequence's flags. Models that follow skrl's examples reset on `terminated` alone."""
    return {"terminated": forget, "truncated": truncated}


def check_unclipped(model: Any, role: str) -> None:
    if private.clips_values(model):
        raise ValueError(
            f"expected clip_actions=False on the {role} model, found True, which would clip each "
            "value to the action space: change it in DeterministicMixin.__init__"
        )
