"""`LSTM`, `GRU` and `RNN`. Pickles name them by this module.

Each class spells out its `forward`, since TorchScript looks overloads up by the class's name.
"""

from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastrnn._layers.torch_layer import Mask, TorchLayer
from fastrnn._torch_private import overload_method

__all__ = ["GRU", "LSTM", "RNN"]

Pair = tuple[Tensor, Tensor]


class LSTM(TorchLayer, nn.LSTM):
    """`torch.nn.LSTM`, whose state never crosses an episode boundary.

    It takes torch's arguments and the keyword `backend`: `"auto"`, or the name of the one backend
    that may serve its calls. Parameters and `state_dict` are torch's.
    """

    @overload
    @overload_method
    def forward(
        self, input: Tensor, hx: Pair | None = None, done: Mask = None, reset: Mask = None
    ) -> tuple[Tensor, Pair]: ...

    @overload
    @overload_method
    def forward(
        self, input: PackedSequence, hx: Pair | None = None, done: Mask = None, reset: Mask = None
    ) -> tuple[PackedSequence, Pair]: ...

    def forward(self, input: Any, hx: Any = None, done: Any = None, reset: Any = None) -> Any:
        """Runs torch's `forward`, with two optional masks shaped like `input` without its features.

        `done[t]` says that an episode ended with step t, and `reset[t]` that step t starts one.
        State that would pass from one episode to the next is zero instead: so `reset[0]` drops
        `hx`, and `done[T - 1]` zeroes the state returned.
        """
        if not torch.jit.is_scripting():
            return self._run(input, hx, done, reset)
        elif isinstance(input, PackedSequence):
            return self._run_packed(input, hx, done, reset)
        else:
            return self._run_scripted(input, hx, done, reset)


class GRU(TorchLayer, nn.GRU):
    """`torch.nn.GRU`, whose state never crosses an episode boundary. See `LSTM`."""

    @overload
    @overload_method
    def forward(
        self, input: Tensor, hx: Tensor | None = None, done: Mask = None, reset: Mask = None
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    @overload_method
    def forward(
        self, input: PackedSequence, hx: Tensor | None = None, done: Mask = None, reset: Mask = None
    ) -> tuple[PackedSequence, Tensor]: ...

    def forward(self, input: Any, hx: Any = None, done: Any = None, reset: Any = None) -> Any:
        """See `LSTM.forward`."""
        if not torch.jit.is_scripting():
            return self._run(input, hx, done, reset)
        elif isinstance(input, PackedSequence):
            return self._run_packed(input, hx, done, reset)
        else:
            return self._run_scripted(input, hx, done, reset)


class RNN(TorchLayer, nn.RNN):
    """`torch.nn.RNN`, whose state never crosses an episode boundary. See `LSTM`."""

    @overload
    @overload_method
    def forward(
        self, input: Tensor, hx: Tensor | None = None, done: Mask = None, reset: Mask = None
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    @overload_method
    def forward(
        self, input: PackedSequence, hx: Tensor | None = None, done: Mask = None, reset: Mask = None
    ) -> tuple[PackedSequence, Tensor]: ...

    def forward(self, input: Any, hx: Any = None, done: Any = None, reset: Any = None) -> Any:
        """See `LSTM.forward`."""
        if not torch.jit.is_scripting():
            return self._run(input, hx, done, reset)
        elif isinstance(input, PackedSequence):
            return self._run_packed(input, hx, done, reset)
        else:
            return self._run_scripted(input, hx, done, reset)
