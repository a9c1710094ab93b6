"""The specification, in plain torch: any device, any dtype, any order of derivative."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastrnn._kernels.boundaries import closed_boundaries
from fastrnn._kernels.contract import Call

State = list[Tensor]
Outputs = tuple[Tensor, State]  # the output, and the state after it
Step = Callable[[Tensor, Tensor, State], State]  # from the products with x and with h


def lstm_cell(from_x: Tensor, from_h: Tensor, state: State) -> State:
    i, f, g, o = (from_x + from_h).chunk(4, dim=-1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return [o.sigmoid() * c.tanh(), c]


def gru_cell(from_x: Tensor, from_h: Tensor, state: State) -> State:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x.chunk(3, dim=-1), from_h.chunk(3, dim=-1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    return [(1 - z) * (x_n + r * h_n).tanh() + z * state[0]]


def rnn_tanh_cell(from_x: Tensor, from_h: Tensor, state: State) -> State:
    return [(from_x + from_h).tanh()]


def rnn_relu_cell(from_x: Tensor, from_h: Tensor, state: State) -> State:
    return [(from_x + from_h).relu()]


STEPS = {"lstm": lstm_cell, "gru": gru_cell, "rnn_tanh": rnn_tanh_cell, "rnn_relu": rnn_relu_cell}


def unroll(call: Call, cell: Step | None = None) -> Outputs:
    """Returns the output and the final state. `cell` takes the place of the call's own."""
    cell = cell or STEPS[call.cell]

    def step(from_x: Tensor, state: State) -> Outputs:
        state = cell(from_x, linear(state[0], call.weight_hh, call.bias_hh), state)
        if call.weight_hr is not None:
            state = [linear(state[0], call.weight_hr), state[1]]
        return state[0], state

    layer_axis = call.h.dim() == 3
    state = [part[0] if layer_axis else part for part in (call.h, call.c) if part is not None]
    from_x = linear(call.x, call.weight_ih, call.bias_ih)
    out, state = loop(step, from_x, state, call.done, call.reset, call.batch_first)
    return out, [torch.stack([part]) for part in state] if layer_axis else state


def loop(
    step: Callable[[Tensor, State], Outputs],
    x: Tensor,
    state: State,
    done: Tensor | None,
    reset: Tensor | None,
    batch_first: bool,
) -> Outputs:
    """Runs `step` over time, and zeroes the state at each episode boundary."""
    closed = closed_boundaries(done, reset, batch_first)

    def cross(boundary: int, state: State) -> State:
        if closed is None:
            return state
        # Multiplying by the mask would let a NaN into the next episode.
        return [torch.where(closed[boundary].unsqueeze(1), 0, part) for part in state]

    outputs, state = [], cross(0, state)
    for index, each in enumerate(x.unbind(int(batch_first))):
        output, state = step(each, state)
        outputs.append(output)
        state = cross(index + 1, state)
    return torch.stack(outputs, dim=int(batch_first)), state
