"""A cell that torch lacks: the GRU of Dreamer, whose gates pass through a LayerNorm."""

import torch
from torch import Tensor, nn

import fastrnn


class LayerNormGRU(fastrnn.Recurrent):
    def __init__(self, inputs: int, hidden: int, batch_first: bool = False) -> None:
        super().__init__(state_sizes=[hidden], batch_first=batch_first)
        self.linear = nn.Linear(inputs + hidden, 3 * hidden, bias=False)
        self.norm = nn.LayerNorm(3 * hidden)

    def step(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        (h,) = state
        reset, candidate, update = self.norm(self.linear(torch.cat([x, h], 1))).chunk(3, 1)
        candidate = torch.tanh(reset.sigmoid() * candidate)
        update = torch.sigmoid(update - 1)  # so that a new cell keeps most of its state
        h = update * candidate + (1 - update) * h
        return h, [h]


if __name__ == "__main__":
    layer = LayerNormGRU(4, 8)
    x, done = torch.randn(6, 2, 4), torch.zeros(6, 2, dtype=torch.bool)
    done[2, 0] = True
    out, h = layer(x, done=done)
    torch.testing.assert_close(out[3:, 0], layer(x[3:, 0])[0])  # a new episode starts afresh
    print(f"outputs {list(out.shape)}, state {list(h.shape)}")
