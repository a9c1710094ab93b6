"""The last resort of "auto": torch's own layer, called once between one reset and the next.

This is the loop that users write by hand, so nobody is slower than they were. It reads the mask
back to the host.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastrnn._backends.contract import Call

State = tuple[Tensor, ...]


def run(call: Call) -> tuple[Tensor, State]:
    weights = [call.weight_ih, call.weight_hh]
    if call.bias_ih is not None or call.bias_hh is not None:
        biases = (call.bias_ih, call.bias_hh)
        weights += [call.weight_hh.new_zeros(len(weights[0])) if b is None else b for b in biases]
    if call.weight_hr is not None:
        weights.append(call.weight_hr)
    state = tuple(part[None] for part in (call.h, call.c) if part is not None)
    out, state = run_stack(call, state, weights)
    return out, tuple(part[0] for part in state)


def run_stack(
    first: Call, state: State, weights: Sequence[Tensor], dropout: float = 0.0
) -> tuple[Tensor, State]:
    """Layers in one direction, of which `first` is the first. States are `[layers, B, H]`."""
    x, closed, step_axis = first.x, first.closed, int(first.batch_first)
    steps = x.shape[step_axis]
    cut = [False] * (steps + 1) if closed is None else closed.any(dim=1).tolist()
    bounds = [0, *(boundary for boundary in range(1, steps) if cut[boundary]), steps]

    def cross(boundary: int, state: State) -> State:
        if closed is None or not cut[boundary]:
            return state
        return tuple(torch.where(closed[boundary, :, None], 0, part) for part in state)

    bias = first.bias_ih is not None or first.bias_hh is not None
    # cuDNN keeps what backward needs only in training.
    train = torch.is_grad_enabled() or dropout > 0
    settings = (list(weights), bias, len(state[0]), dropout, train, False, first.batch_first)
    pieces = x.split_with_sizes([b - a for a, b in itertools.pairwise(bounds)], step_axis)
    state, outputs = cross(0, tuple(part.contiguous() for part in state)), []
    for end, piece in zip(bounds[1:], pieces, strict=True):
        hx = state if first.cell == "lstm" else state[0]
        out, *leaving = getattr(torch, first.cell)(piece, hx, *settings)
        outputs.append(out)
        state = cross(end, tuple(leaving))
    # Copies, which the caller may change: torch saves some of its results for backward.
    return torch.cat(outputs, step_axis), tuple(part.clone() for part in state)
