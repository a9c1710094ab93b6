"""The arms of `fastrnn bench`, with TorchRL's kernels and one arm for each of our backends."""

import torch
from torch import Tensor, nn

from fastrnn._bench.arms import BASELINES, Arm, Forward, State, ours

GPU_ARMS = ("torchrl", "fastrnn_triton")  # in Triton, which takes seconds to compile a shape


def _torchrl(layer: nn.RNNBase, done: Tensor) -> Forward:
    """Runs the kernels behind TorchRL's `recurrent_backend="triton"`, without a TensorDict.

    They use tf32, as cuDNN and ours do. TorchRL's default precision is slower.
    """
    from torchrl.modules.tensordict_module._rnn_triton import gru_triton, lstm_triton

    kernels = {"LSTM": lstm_triton, "GRU": gru_triton}
    if layer.mode not in kernels:
        raise ValueError(f"TorchRL has no kernel for {layer.mode}")
    kernel = kernels[layer.mode]
    is_init = torch.cat([torch.zeros_like(done[:1]), done[:-1]]).T.contiguous()
    # It takes a state for every step, and resets to that. Its users have those stored.
    stored: list[list[Tensor]] = []

    def forward(x: Tensor, state: State) -> Tensor:
        if not stored:
            later = (0, 0, 0, len(x) - 1)
            stored.extend(
                [nn.functional.pad(part[:, None], later) for part in parts]
                for parts in zip(*state, strict=True)
            )
        x = x.transpose(0, 1)
        for states, weights in zip(stored, layer.all_weights, strict=True):
            x = kernel(x, *states, *weights, is_init, input_precision="tf32")[0]
        return x.transpose(0, 1)

    return forward


def arms(device: str) -> dict[str, Arm]:
    """Returns the arms for a device. Ours name their backend, so none can fall back on another."""
    return {
        "fastrnn": ours(device),
        **BASELINES,
        "torchrl": Arm(_torchrl),
        "fastrnn_triton": ours("triton"),
    }


ARMS = tuple(arms("cuda"))
