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

    Its parameters, initial values and `state_dict` are torch's, and so are its results when it is
    given no mask.

    Args:
        *args: those of `torch.nn.LSTM`, such as `input_size` and `hidden_size`.
        backend: `"auto"`, or the name of the one backend that may serve its calls.
        **kwargs: those of `torch.nn.LSTM`, such as `num_layers` and `batch_first`.

    Example:
        >>> import torch, fastrnn
        >>> lstm = fastrnn.LSTM(6, 32)
        >>> out, (h, c) = lstm(torch.randn(16, 4, 6), done=torch.rand(16, 4) < 0.1)
        >>> out.shape, h.shape
        (torch.Size([16, 4, 32]), torch.Size([1, 4, 32]))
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
        """Runs the layer over a sequence, and zeroes the state at each episode boundary.

        A mask is shaped like `input` without its features, and may have a last axis of 1. It may be
        bool, integer or floating. Either mask may be given, or both.

        Args:
            input: `[T, B, I]`; or `[B, T, I]` under `batch_first`; or `[T, I]` for one sequence.
            hx: the initial `(h, c)`, each `[layers * directions, B, H]`, or None for zeros.
            done: non-zero where an episode ended with that step. `done[T - 1]` zeroes the final
                state.
            reset: non-zero where that step starts an episode. `reset[0]` drops `hx`.

        Returns:
            The output, `[T, B, directions * H]` in the input's layout, and the final `(h, c)`.
        """
        if not torch.jit.is_scripting():
            return self._run(input, hx, done, reset)
        elif isinstance(input, PackedSequence):
            return self._run_packed(input, hx, done, reset)
        else:
            return self._run_scripted(input, hx, done, reset)


class GRU(TorchLayer, nn.GRU):
    """`torch.nn.GRU`, whose state never crosses an episode boundary.

    It takes torch's arguments and the keyword `backend`, as `LSTM` does.

    Example:
        >>> import torch, fastrnn
        >>> gru = fastrnn.GRU(6, 32, batch_first=True)
        >>> out, h = gru(torch.randn(4, 16, 6), done=torch.rand(4, 16) < 0.1)
        >>> out.shape, h.shape
        (torch.Size([4, 16, 32]), torch.Size([1, 4, 32]))
    """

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
        """Runs the layer as `LSTM.forward` does, with one tensor `h` as the state."""
        if not torch.jit.is_scripting():
            return self._run(input, hx, done, reset)
        elif isinstance(input, PackedSequence):
            return self._run_packed(input, hx, done, reset)
        else:
            return self._run_scripted(input, hx, done, reset)


class RNN(TorchLayer, nn.RNN):
    """`torch.nn.RNN`, whose state never crosses an episode boundary.

    It takes torch's arguments and the keyword `backend`, as `LSTM` does.

    Example:
        >>> import torch, fastrnn
        >>> rnn = fastrnn.RNN(6, 32, nonlinearity="relu")
        >>> out, h = rnn(torch.randn(16, 4, 6), reset=torch.rand(16, 4) < 0.1)
        >>> out.shape, h.shape
        (torch.Size([16, 4, 32]), torch.Size([1, 4, 32]))
    """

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
        """Runs the layer as `LSTM.forward` does, with one tensor `h` as the state."""
        if not torch.jit.is_scripting():
            return self._run(input, hx, done, reset)
        elif isinstance(input, PackedSequence):
            return self._run_packed(input, hx, done, reset)
        else:
            return self._run_scripted(input, hx, done, reset)
