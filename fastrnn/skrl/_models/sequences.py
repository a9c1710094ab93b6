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
    """The sequences have `length` steps, which is the model's own, or more."""
    steps = inputs["terminated"].shape[1]
    if steps == length or not states or isinstance(model, RecurrentMixin):
        return _call(model, role, inputs, states, final)
    # A hand-written model takes exactly `length` steps, so the last step fills its last sequence.
    order = torch.arange(steps + -steps % length, device=states[0].device)
    padded = {name: x.index_select(1, order.clamp(max=steps - 1)) for name, x in inputs.items()}
    for name in ("terminated", "truncated"):
        padded[name][:, steps - 1 :].fill_(False)
    pieces = []
    for start in range(0, steps, length):
        piece = cut(padded, start, start + length)
        pieces.append(_call(model, role, piece, states, final=start + length < steps))
        states = pieces[-1].states
    result = torch.cat([piece.result for piece in pieces], 1)[:, :steps]
    log_probs = [piece.log_prob for piece in pieces if piece.log_prob is not None]
    return Output(result, torch.cat(log_probs, 1)[:, :steps] if log_probs else None, [])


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
