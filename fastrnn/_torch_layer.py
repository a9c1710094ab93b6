"""What our layers leave to torch's own layer. TorchScript compiles this too.

That is a script, a `PackedSequence`, a call that no kernel serves, and the wording of errors.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastrnn._kernels import segments, tracers


class TorchLayer(nn.RNNBase):
    """A state is `[h, c]` or `[h]`, and each part of it `[layers * directions, B, H]`."""

    backend: str

    def _state_sizes(self) -> list[int]:
        """The widths of h and, in an LSTM, c."""
        if self.mode != "LSTM":
            return [self.hidden_size]
        return [self.proj_size if self.proj_size > 0 else self.hidden_size, self.hidden_size]

    def _as_hx(self, state: list[Tensor]) -> Any:
        """A state as `forward` takes and returns it."""
        raise NotImplementedError

    def _zeros(self, x: Tensor, rows: int) -> list[Tensor]:
        count = self.num_layers * (2 if self.bidirectional else 1)
        sizes = self._state_sizes()
        if self.proj_size > 0:
            return [x.new_zeros([count, rows, size]) for size in sizes]
        zeros = x.new_zeros([count, rows, self.hidden_size])  # one launch for h and c
        return [zeros for _ in sizes]

    def _weights(self, names: list[str]) -> list[Any]:
        """Read afresh, since they may be computed or swapped. `getattr` is slow on a parameter."""
        parameters, weights = self._parameters, []
        for name in names:
            weights.append(parameters[name] if name in parameters else getattr(self, name))
        return weights

    def _stack(self) -> segments.Stack:
        """All layers, as torch's own takes them."""
        train = self.training
        if torch.jit.is_scripting():
            weights: list[Tensor] = self._flat_weights  # type: ignore[assignment]
        else:
            weights = self._weights(self._flat_weights_names)
            if weights[0].is_cuda:
                self._update_flat_weights()  # keeps them in the one buffer that cuDNN wants
            train = train or segments.expects_backward()
        dropout = self.dropout if self.training else 0.0
        return segments.Stack(
            self.mode.lower(),
            weights,
            self.bias,
            self.num_layers,
            dropout,
            train,
            bool(self.bidirectional),
            self.batch_first,
        )

    def _run_all_in_torch(
        self, x: Tensor, done: Tensor | None, reset: Tensor | None, state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Every layer at once. With a mask there must be only one direction."""
        return segments.run_stack(self._stack(), x, done, reset, state)

    def _run_one_in_torch(
        self, index: int, x: Tensor, done: Tensor | None, reset: Tensor | None, state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """One layer in one direction, from its own part of the state."""
        cell, weights, bias, _, _, train, _, batch_first = self._stack()
        count = len(self._all_weights[index])
        weights = weights[index * count : (index + 1) * count]
        stack = segments.Stack(cell, weights, bias, 1, 0.0, train, False, batch_first)
        return segments.run_stack(stack, x, done, reset, [s[index : index + 1] for s in state])

    def _run_packed(
        self,
        x: PackedSequence,
        given: list[Tensor] | None,
        done: Tensor | None,
        reset: Tensor | None,
    ) -> tuple[PackedSequence, list[Tensor]]:
        if done is not None or reset is not None:
            raise ValueError(
                "expected a tensor as the input that goes with done or reset, found a "
                "PackedSequence: pad it with torch.nn.utils.rnn.pad_packed_sequence"
            )
        self._check_torch_may_serve("a PackedSequence")
        data, sizes, order, undo = x
        state = self._zeros(data, int(sizes[0])) if given is None else given
        self._check(data, state, sizes)
        if order is not None:
            state = [part.index_select(1, order) for part in state]
        out, state = segments.run_packed(self._stack(), data, sizes, state)
        if undo is not None:
            state = [part.index_select(1, undo) for part in state]
        return PackedSequence(out, sizes, order, undo), state

    def _check_torch_may_serve(self, what: str) -> None:
        if self.backend != "auto" and self.backend != "reference":
            raise RuntimeError(f"backend '{self.backend}' cannot serve {what}: use backend='auto'")

    def _check(self, x: Tensor, state: list[Tensor], sizes: Tensor | None) -> None:
        """Torch's own checks, for torch's own errors."""
        if not torch.jit.is_scripting():
            if tracers.in_strict_export():
                return  # torch 2.5's cannot follow them
            if x.dtype != getattr(self._flat_weights[0], "dtype", None):
                self._update_flat_weights()  # which those checks read, and which may be stale
        self.check_forward_args(x, self._as_hx(state), sizes)

    def _wrong_input_axes(self, axes: int) -> str:
        if self.mode.startswith("RNN"):
            return f"RNN: Expected input to be 2D or 3D, got {axes}D tensor instead"
        return f"{self.mode}: Expected input to be 2D or 3D, got {axes}D instead"

    def _wrong_state_axes(self, state: list[Tensor], axes: int) -> str:
        kind, names = "batched" if axes == 3 else "unbatched", "hx"
        found = f"{state[0].dim()}-D tensor"
        if len(state) == 2:
            names, found = "hx and cx", f"({state[0].dim()}-D, {state[1].dim()}-D) tensors"
        return f"For {kind} {axes}-D input, {names} should also be {axes}-D but got {found}"
