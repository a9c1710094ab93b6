"""Calls torch's own layer once for each stretch between resets, for calls that no kernel serves.

This is the loop that users write by hand, and it reads the mask back to the host. A scripted module
runs it too, so most of this file must compile under TorchScript.
"""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from fastrnn._kernels import tracers
from fastrnn._kernels.boundaries import closed_boundaries, mirrored
from fastrnn._kernels.contract import Call

# The autograd nodes of torch's layers that cannot be differentiated.
_FIRST_ORDER = ("CudnnRnn", "MiopenRnn", "LstmMps")


class Stack(NamedTuple):
    """A cell's name, and the arguments of torch's function of that name."""

    cell: str
    weights: list[Tensor]
    bias: bool
    layers: int
    dropout: float
    train: bool  # applies the dropout, and makes cuDNN prepare for backward
    bidirectional: bool
    batch_first: bool


def expects_backward() -> bool:
    """Tells whether backward may follow. A trace must not depend on the grad mode."""
    return torch.is_grad_enabled() and not tracers.needing_plain_torch()


def run_layer(call: Call) -> tuple[Tensor, list[Tensor]]:
    weights = [call.weight_ih, call.weight_hh]
    if bias := call.bias_ih is not None or call.bias_hh is not None:
        biases = (call.bias_ih, call.bias_hh)
        weights += [call.weight_hh.new_zeros(len(weights[0])) if b is None else b for b in biases]
    if call.weight_hr is not None:
        weights.append(call.weight_hr)
    layer_axis = call.h.dim() == 3
    state = [part if layer_axis else part[None] for part in (call.h, call.c) if part is not None]
    stack = Stack(call.cell, weights, bias, 1, 0.0, expects_backward(), False, call.batch_first)
    out, state = run_stack(stack, call.x, call.done, call.reset, state)
    return out, state if layer_axis else [part[0] for part in state]


def run_stack(
    stack: Stack, x: Tensor, done: Tensor | None, reset: Tensor | None, state: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Runs all layers. Each part of the state is `[layers * directions, B, H]`."""
    if not stack.bidirectional or (done is None and reset is None):
        return _run_segments(stack, x, done, reset, state)
    # The two directions meet the segments in opposite orders, so each runs by itself.
    cell, weights, bias, layers, dropout, train, _, batch_first = stack
    count, out = len(weights) // (2 * layers), x
    finals: list[list[Tensor]] = []
    for index in range(2 * layers):
        own = weights[index * count : (index + 1) * count]
        one = Stack(cell, own, bias, 1, 0.0, train, False, batch_first)
        first = [part[index : index + 1] for part in state]
        if index % 2 == 0:
            x = torch.dropout(out, dropout, train) if index > 0 and dropout > 0 else out
            out, final = _run_segments(one, x, done, reset, first)
        else:
            mirror, ends, starts = mirrored(x, done, reset, batch_first)
            back, final = _run_segments(one, mirror, ends, starts, first)
            out = torch.cat([out, back.flip(1 if batch_first else 0)], -1)
        finals.append(final)
    return out, [torch.cat([each[i] for each in finals]) for i in range(len(state))]


def _run_segments(
    stack: Stack, x: Tensor, done: Tensor | None, reset: Tensor | None, state: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Runs one call for each stretch between resets.

    The results are copies that the caller may change, because torch saves its own for backward.
    """
    state = [part.contiguous() for part in state]
    closed = closed_boundaries(done, reset, stack.batch_first)
    if closed is None:
        out, state = _run_piece(stack, x, state)
        return out.clone(), [part.clone() for part in state]

    step_axis = 1 if stack.batch_first else 0
    cuts: list[bool] = closed[1:-1].any(dim=1).tolist()
    lengths = [1]
    for cut in cuts:
        lengths.append(1 if cut else lengths.pop() + 1)
    outputs: list[Tensor] = []
    boundary = 0
    for piece in x.split_with_sizes(lengths, step_axis):
        out, state = _run_piece(stack, piece, _cross(closed[boundary], state))
        outputs.append(out)
        boundary += piece.size(step_axis)
    return torch.cat(outputs, step_axis), _cross(closed[-1], state)


def run_packed(
    stack: Stack, data: Tensor, sizes: Tensor, state: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Runs the data and batch sizes of a `PackedSequence`, with the state's rows in its order."""
    cell, weights, bias, layers, dropout, train, both, _ = stack
    h = state[0]
    if cell == "lstm":
        out, h, c = torch.lstm(data, sizes, state, weights, bias, layers, dropout, train, both)
        return out.clone(), [h.clone(), c.clone()]
    if cell == "gru":
        out, h = torch.gru(data, sizes, h, weights, bias, layers, dropout, train, both)
    elif cell == "rnn_tanh":
        out, h = torch.rnn_tanh(data, sizes, h, weights, bias, layers, dropout, train, both)
    elif cell == "rnn_relu":
        out, h = torch.rnn_relu(data, sizes, h, weights, bias, layers, dropout, train, both)
    else:
        raise ValueError(f"expected a cell that torch has, found {cell}")
    return out.clone(), [h.clone()]


def _cross(closed: Tensor, state: list[Tensor]) -> list[Tensor]:
    return [part.masked_fill(closed.unsqueeze(1), 0) for part in state]


def _run_piece(stack: Stack, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Calls torch's function for the cell, which TorchScript cannot look up by name."""
    cell, weights, bias, layers, dropout, train, both, batch_first = stack
    h, c = state[0], state[-1]
    if cell == "lstm":
        out, h, c = torch.lstm(x, state, weights, bias, layers, dropout, train, both, batch_first)
    elif cell == "gru":
        out, h = torch.gru(x, h, weights, bias, layers, dropout, train, both, batch_first)
    elif cell == "rnn_tanh":
        out, h = torch.rnn_tanh(x, h, weights, bias, layers, dropout, train, both, batch_first)
    elif cell == "rnn_relu":
        out, h = torch.rnn_relu(x, h, weights, bias, layers, dropout, train, both, batch_first)
    else:
        raise ValueError(f"expected a cell that torch has, found {cell}")
    if not torch.jit.is_scripting():
        _explain_second_derivatives(h)
    return out, [h, c][: len(state)]


def _explain_second_derivatives(h: Tensor) -> None:
    """Replaces torch's refusal of a second derivative with one that names the reference."""
    node = None if torch.compiler.is_compiling() else h.grad_fn
    if node is not None and node.name().startswith(_FIRST_ORDER):
        node.register_hook(_watch_gradients)


def _watch_gradients(grads: tuple[Tensor | None, ...], incoming: object) -> None:
    for grad in grads:
        if grad is not None and grad.requires_grad:
            grad.register_hook(_refuse)


def _refuse(grad: Tensor) -> NoReturn:
    raise RuntimeError(
        "backend='auto' handed this call to torch's own layer, which has no second derivatives on "
        "this device: use backend='reference'"
    )
