"""Runs a model over sequences, from the state at the start of each."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn.skrl._models import calls
from fastrnn.skrl._models.recurrent import RecurrentMixin, StartStates
from fastrnn.skrl._models.states import new_states

Sequences = dict[str, Tensor]  # a model's inputs, each [sequences, steps, ...]


class Output(NamedTuple):
    result: Tensor  # [sequences, steps, ...]
    log_prob: Tensor | None  # [sequences, steps, 1], of a policy
    states: list[Tensor]  # after the last step and its reset, if they were asked for


def forward(
    model: Any, role: str, inputs: Sequences, states: list[Tensor], length: int, final: bool = False
) -> Output:
    """The sequences have `length` steps, which is the model's own, or one more."""
    steps = inputs["terminated"].shape[1]
    if steps == length or not states or isinstance(model, RecurrentMixin):
        return _call(model, role, inputs, states, final)
    # A hand-written model takes exactly `length` steps, so the last one fills a second sequence.
    head = _call(model, role, cut(inputs, 0, length), states, final=True)
    last = {name: x[:, -1:].repeat_interleave(length, dim=1) for name, x in inputs.items()}
    last |= dict.fromkeys(("terminated", "truncated"), torch.zeros_like(last["terminated"]))
    tail = _call(model, role, last, head.states, final=False)
    result = torch.cat([head.result, tail.result[:, :1]], 1)
    if head.log_prob is None or tail.log_prob is None:
        return Output(result, None, [])
    return Output(result, torch.cat([head.log_prob, tail.log_prob[:, :1]], 1), [])


def advance(
    model: Any, role: str, inputs: Sequences, states: list[Tensor], length: int
) -> list[Tensor]:
    """The states after the sequences. A hand-written model needs a multiple of `length` steps."""
    total = inputs["terminated"].shape[1]
    stride = total if isinstance(model, RecurrentMixin) else length
    for start in range(0, total, stride) if states else ():
        piece = cut(inputs, start, start + stride)
        states = _call(model, role, piece, states, final=True).states
    return states


def cut(inputs: Sequences, start: int, stop: int) -> Sequences:
    return {name: x[:, start:stop].contiguous() for name, x in inputs.items()}


def _call(model: Any, role: str, inputs: Sequences, states: list[Tensor], final: bool) -> Output:
    shape = inputs["terminated"].shape[:2]
    # Contiguous, since hand-written models take views.
    flat: dict[str, Any] = {name: x.flatten(0, 1).contiguous() for name, x in inputs.items()}
    if states and isinstance(model, RecurrentMixin):
        flat["rnn"] = StartStates(states, shape[1])
    elif states:  # in every step's slot: after skrl's examples, a target critic reads the second
        flat["rnn"] = [state.repeat_interleave(shape[1], dim=1) for state in states]
    result, outputs = calls.act(model, flat, role)
    if final and states:
        done = inputs["terminated"][None, :, -1]
        after = new_states(model, role, flat["rnn"], [outputs], rows=shape[0])
        states = [torch.where(done, 0, state.float()) for state in after]
    log_prob = outputs["log_prob"].unflatten(0, shape) if "log_prob" in outputs else None
    return Output(result.unflatten(0, shape), log_prob, states if final else [])
