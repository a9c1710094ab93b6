"""Cells of a user's own, and their oracle: a loop over each episode in float64."""

import copy
import itertools

import torch
from torch import nn

import fastrnn
from examples.layer_norm_gru import LayerNormGRU


class ThreeStates(fastrnn.Recurrent):
    """An LSTM of torch's cell, with a trace of its inputs. No state is as wide as the output."""

    def __init__(self, inputs, hidden, batch_first=False):
        super().__init__([5, 5, inputs], batch_first)
        self.cell, self.head = nn.LSTMCell(inputs, 5), nn.Linear(5 + inputs, hidden)

    def step(self, x, state):
        h, c = self.cell(x, (state[0], state[1]))
        trace = 0.5 * state[2] + x
        return self.head(torch.cat([h, trace], 1)), [h, c, trace]


OWN_CELLS = (LayerNormGRU, ThreeStates)


def dreamers_step(layer, x, state):
    """The example's arithmetic once more, for one row, from its definition."""
    sums = layer.linear.weight @ torch.cat([x, state[0]])
    sums = (sums - sums.mean()) / (sums.var(unbiased=False) + 1e-5).sqrt()
    r, n, z = (sums * layer.norm.weight + layer.norm.bias).view(3, -1)
    z = 1 / (1 + (1 - z).exp())
    h = state[0] + z * (torch.tanh(n / (1 + (-r).exp())) - state[0])
    return h, [h]


def three_states_step(layer, x, state):
    h, c = layer.cell(x, tuple(state[:2]))
    trace = state[2] / 2 + x
    return layer.head(torch.cat([h, trace])), [h, c, trace]


def exact(layer):
    return copy.deepcopy(layer).to("cpu", torch.float64)


def each_episode(layer, x, state=None, done=None, reset=None):
    """Takes `x` of `[T, B, I]`, masks of `[T, B]` and a list of `[1, B, S]`, and returns alike."""
    step = dreamers_step if isinstance(layer, LayerNormGRU) else three_states_step
    zeros = [x.new_zeros(size) for size in layer.state_sizes]
    outs, finals = [], []
    for row in range(x.shape[1]):
        ends, starts = ([0] * len(x) if m is None else m[:, row].tolist() for m in (done, reset))
        cuts = [0, *(t for t in range(1, len(x)) if ends[t - 1] or starts[t]), len(x)]
        own = []
        for begin, end in itertools.pairwise(cuts):
            fresh = begin or starts[0] or state is None
            current = zeros if fresh else [part[0, row] for part in state]
            for t in range(begin, end):
                out, current = step(layer, x[t, row], current)
                own.append(out)
        outs.append(torch.stack(own))
        finals.append(zeros if ends[-1] else current)
    return torch.stack(outs, 1), [torch.stack(parts)[None] for parts in zip(*finals, strict=True)]
