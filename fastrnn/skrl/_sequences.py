"""Runs a model over sequences, from the state at the start of each."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn.skrl import _models
from fastrnn.skrl._mixin import STEPS, RecurrentMixin
from fastrnn.skrl._states import new_states

Sequences = dict[str, Tensor]  # a model's inputs, each [sequences, steps, ...]


class Pass(NamedTuple):
    result: Tensor  # [sequences, steps, ...]
    log_prob: Tensor  # [sequences, steps, 1], of a policy
    states: list[Tensor]  # after the last step and its reset, if they were asked for


def run(
    model: Any, role: str, inputs: Sequences, states: list[Tensor], length: int, final: bool = False
) -> Pass:
    """The sequences have `length` steps, which is the model's own, or one more."""
    steps = inputs["terminated"].shape[1]
    if steps == length or not states or isinstance(model, RecurrentMixin):
        return _call(model, role, inputs, states, final)
    # A hand-written model takes exactly `length` steps, so the last one fills a second sequence.
    head = _call(model, role, first_steps(inputs, length), states, final=True)
    last = {name: x[:, -1:].repeat_interleave(length, dim=1) for name, x in inputs.items()}
    last |= dict.fromkeys(("terminated", "truncated"), torch.zeros_like(last["terminated"]))
    tail = _call(model, role, last, head.states, final=False)
    result, log_prob = (
        torch.cat([a, b[:, :1]], 1) for a, b in zip(head[:2], tail[:2], strict=True)
    )
    return Pass(result, log_prob, [])


def first_steps(inputs: Sequences, steps: int) -> Sequences:
    return {name: x[:, :steps] for name, x in inputs.items()}


def _call(model: Any, role: str, inputs: Sequences, states: list[Tensor], final: bool) -> Pass:
    shape = inputs["terminated"].shape[:2]
    # Contiguous, since hand-written models take views.
    flat: dict[str, Any] = {name: x.flatten(0, 1).contiguous() for name, x in inputs.items()}
    # In every step's slot: after skrl's examples, a target critic reads the second.
    given = [state.repeat_interleave(shape[1], dim=1) for state in states]
    if states:
        flat |= {"rnn": given, STEPS: shape[1]}
    result, outputs = _models.act(model, flat, role)
    if final and states:
        done = inputs["terminated"][None, :, -1]
        after = new_states(model, role, given, [outputs], rows=shape[0])
        states = [torch.where(done, 0, state.float()) for state in after]
    log_prob = outputs.get("log_prob", result.new_zeros(len(result), 1))
    return Pass(result.unflatten(0, shape), log_prob.unflatten(0, shape), states if final else [])
