"""Runs a model over sequences, from the state at the start of each."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn.skrl._compat.hooks import Inputs
from fastrnn.skrl._models import calls
from fastrnn.skrl._models.recurrent import RecurrentMixin, StartStates, check_states_advanced

Sequences = dict[str, Tensor]  # a model's inputs, each [sequences, steps, ...]


class Output(NamedTuple):
    result: Tensor  # [sequences, steps, ...]
    log_prob: Tensor | None  # [sequences, steps, 1], of a policy
    states: list[Tensor]  # after the last step and its reset, if they were asked for


def forward(
    model: Any, role: str, inputs: Sequences, states: list[Tensor], length: int, final: bool = False
) -> Output:
    """Runs a model over sequences of `length` steps, which is the model's own, or of more."""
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
    """Returns the states after the sequences. A hand-written model needs whole `length`s."""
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
    elif states:  # fill every step's slot: a target like skrl's examples reads the second
        flat["rnn"] = [state.repeat_interleave(shape[1], dim=1) for state in states]
    result, outputs = calls.act(model, flat, role)
    if final and states:
        done = inputs["terminated"][None, :, -1]
        after = new_states(model, role, flat["rnn"], [outputs], rows=shape[0])
        states = [torch.where(done, 0, state) for state in after]
    log_prob = outputs["log_prob"].unflatten(0, shape) if "log_prob" in outputs else None
    return Output(result.unflatten(0, shape), log_prob, states if final else [])


def new_states(
    model: Any,
    role: str,
    before: list[Tensor],
    outputs: list[Inputs],
    rows: int,
    complete: bool = True,
) -> list[Tensor]:
    """Takes the new states from the outputs of a model's calls. If `complete`, all must be new."""
    returned = [each["rnn"] for each in outputs if each.get("rnn")]
    if set(map(len, returned)) != {len(before)}:
        raise ValueError(
            f"expected the {role} model to return its {len(before)} new state(s) in "
            f"outputs['rnn'], found {[len(states) for states in returned] or 'none'}: "
            "`compute` must return the outputs of `recur`, or if written by hand, "
            "{'rnn': [h]} or {'rnn': [h, c]}"
        )
    after = returned[0]
    for states in returned[1:]:  # in a shared model, each role may advance layers of its own
        after = [b if a is old else a for old, a, b in zip(before, after, states, strict=True)]
    if complete:
        check_states_advanced(model, before, after)
    expected, found = [(len(s), rows, s.shape[2]) for s in before], [tuple(s.shape) for s in after]
    if found != expected:
        raise ValueError(f"expected new states of {expected} from the {role} model, found {found}")
    return list(map(Tensor.float, after))
