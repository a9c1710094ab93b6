"""fastrnn and its baselines, each written as well as its users would write it.

An arm takes torch's layer and a `done` mask `[T, B]`, does once whatever its users do once a
rollout, and returns the function to time: from `x` and the state to the output `[T, B, H]`.
"""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

import fastrnn

State = tuple[Tensor, ...]
Forward = Callable[[Tensor, State], Tensor]


def _call(layer: nn.RNNBase, x: Tensor, state: State, **masks: Tensor) -> tuple[Tensor, State]:
    if layer.mode == "LSTM":
        return layer(x, state, **masks)
    out, h = layer(x, state[0], **masks)
    return out, (h,)


def _in_pieces(layer: nn.RNNBase, x: Tensor, state: State, done: Tensor, cuts: list[int]) -> Tensor:
    bounds = [0, *cuts, len(x)]
    pieces = x.split([end - begin for begin, end in itertools.pairwise(bounds)])
    keep, outputs = ~done[..., None], []
    for end, piece in zip(bounds[1:], pieces, strict=True):
        out, state = _call(layer, piece, state)
        state = tuple(part * keep[end - 1] for part in state)
        outputs.append(out)
    return torch.cat(outputs) if cuts else outputs[0]


def ours(layer: nn.RNNBase, done: Tensor, on_gpu: str = "cuda") -> Forward:
    twin = getattr(fastrnn, layer.mode)(layer.input_size, layer.hidden_size, layer.num_layers)
    twin.backend = on_gpu if done.is_cuda else "cpu"  # named, so that it cannot fall back
    for name, parameter in layer.named_parameters():
        setattr(twin, name, parameter)
    return lambda x, state: _call(twin, x, state, done=done)[0]


def plain(layer: nn.RNNBase, done: Tensor) -> Forward:
    """No resets, so less work than any other: cuDNN on a GPU."""
    return lambda x, state: _call(layer, x, state)[0]


def segment_loop(layer: nn.RNNBase, done: Tensor) -> Forward:
    """Cuts wherever any row is done, as skrl's documentation and rl_games do."""

    def forward(x: Tensor, state: State) -> Tensor:
        cuts = (done[:-1].any(dim=1).nonzero()[:, 0] + 1).tolist()
        return _in_pieces(layer, x, state, done, cuts)

    return forward


def step_loop(layer: nn.RNNBase, done: Tensor) -> Forward:
    """One call a step, as CleanRL and sb3-contrib do."""
    return lambda x, state: _in_pieces(layer, x, state, done, list(range(1, len(x))))


def split_and_pad(layer: nn.RNNBase, done: Tensor) -> Forward:
    """Each episode is a padded row of one call, as in rsl_rl. Finding the episodes is not timed."""
    steps, rows = done.shape
    starts = torch.cat([torch.ones_like(done[:1]), done[:-1]])
    step = torch.arange(steps, device=done.device)[:, None]
    age = step - (step * starts).cummax(dim=0).values
    episode = starts.flatten().cumsum(0).view(steps, rows) - 1  # first episodes keep their row
    episode = episode.gather(0, step - age)
    episodes, longest = int(episode.max()) + 1, int(age.max()) + 1
    where = (age * episodes + episode).flatten()

    def forward(x: Tensor, state: State) -> Tensor:
        padded = x.new_zeros(longest * episodes, x.shape[-1]).index_copy_(0, where, x.flatten(0, 1))
        state = tuple(nn.functional.pad(part, (0, 0, 0, episodes - rows)) for part in state)
        out, _ = _call(layer, padded.view(longest, episodes, -1), state)
        return out.flatten(0, 1).index_select(0, where).view(steps, rows, -1)

    return forward


def torchrl(layer: nn.RNNBase, done: Tensor) -> Forward:
    """The kernels behind TorchRL's `recurrent_backend="triton"`, without its TensorDict's cost.

    They get tf32, as cuDNN and ours do, though their default is slower.
    """
    from torchrl.modules.tensordict_module._rnn_triton import gru_triton, lstm_triton

    kernel = lstm_triton if layer.mode == "LSTM" else gru_triton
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


ARMS = {
    "fastrnn": ours,
    "plain": plain,
    "segment_loop": segment_loop,
    "split_and_pad": split_and_pad,
    "step_loop": step_loop,
    "torchrl": torchrl,
    "fastrnn_triton": functools.partial(ours, on_gpu="triton"),
}
GPU_ARMS = ("torchrl", "fastrnn_triton")
