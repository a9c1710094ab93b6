"""fastrnn and its baselines, each written as well as its users would write it."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fastrnn
from fastrnn._cells import CELLS
from fastrnn._layers.scan_layer import ScanLayer

State = tuple[Tensor, ...]
Forward = Callable[[Tensor, State], Tensor]


class Arm(NamedTuple):
    """One way to run a layer.

    `prepare` takes torch's layer and a `done` mask `[T, B]`, does whatever its users do once a
    rollout, and returns the function to time: from `x` and the state to the output `[T, B, H]`.
    """

    prepare: Callable[[nn.RNNBase, Tensor], Forward]
    backend: str | None = None  # for an arm of ours
    resets: bool = True
    reads_on_host: bool = False  # so that no CUDA graph can hold it


def ours(backend: str) -> Arm:
    def prepare(layer: Any, done: Tensor) -> Forward:
        sizes = layer.input_size, layer.hidden_size, layer.num_layers
        if isinstance(layer, ScanLayer):
            twin = type(layer)(*sizes, backend=backend)
        else:
            twin = CELLS[layer.mode.lower()].build(fastrnn, *sizes, backend=backend)
        twin.train(layer.training)
        for name, parameter in layer.named_parameters():
            setattr(twin, name, parameter)
        return lambda x, state: _call(twin, x, state, done=done)[0]

    return Arm(prepare, backend)


def _call(layer: nn.Module, x: Tensor, state: State, **masks: Tensor) -> tuple[Tensor, State]:
    if len(state) == 2:
        out, state = layer(x, state, **masks)
        return out, state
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


def plain(layer: nn.RNNBase, done: Tensor) -> Forward:
    """Calls the layer once, with no resets, which is less work. On a GPU, torch calls cuDNN."""
    return lambda x, state: _call(layer, x, state)[0]


def segment_loop(layer: nn.RNNBase, done: Tensor) -> Forward:
    """Cuts wherever any row is done, as skrl's documentation and rl_games do."""

    def forward(x: Tensor, state: State) -> Tensor:
        cuts = (done[:-1].any(dim=1).nonzero()[:, 0] + 1).tolist()
        return _in_pieces(layer, x, state, done, cuts)

    return forward


def step_loop(layer: nn.RNNBase, done: Tensor) -> Forward:
    """Calls the layer once for each step, as CleanRL and sb3-contrib do."""
    return lambda x, state: _in_pieces(layer, x, state, done, list(range(1, len(x))))


def split_and_pad(layer: nn.RNNBase, done: Tensor) -> Forward:
    """Pads each episode into a row of its own, as rsl_rl does. Finding them is not timed."""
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


BASELINES = {
    "plain": Arm(plain, resets=False),
    "segment_loop": Arm(segment_loop, reads_on_host=True),
    "split_and_pad": Arm(split_and_pad),
    "step_loop": Arm(step_loop),
}
# torch has no MinGRU or LRU. Their baselines make the matrix products for all steps at once, and
# then loop over the steps in torch, without resets and with them.
SCAN_BASELINES = {"plain": BASELINES["plain"], "step_loop": Arm(ours("reference").prepare)}
RESETTING = tuple(name for name, arm in BASELINES.items() if arm.resets)
