"""`LSTM`, `GRU` and `RNN`: torch's modules, with layers, directions, dropout and layouts."""

from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastrnn import _ops
from fastrnn._checks import as_mask
from fastrnn._kernels.contract import Call
from fastrnn._torch_private import overload_method
from fastrnn._traceable import Results, Traceable

__all__ = ["GRU", "LSTM", "RNN"]


class RecurrentLayer(Traceable):
    """The base of all our layers, which is not public: what they add to torch's."""

    def __init__(self, *args: Any, backend: str = "auto", **kwargs: Any) -> None:
        _ops.check_name(backend)
        super().__init__(*args, **kwargs)
        self.backend = backend

    def extra_repr(self) -> str:
        backend = "" if self.backend == "auto" else f", backend={self.backend!r}"
        return super().extra_repr() + backend

    def _run(
        self, x: Tensor, given: list[Tensor] | None, done: Tensor | None, reset: Tensor | None
    ) -> Results:
        """Takes any layout. `given` is the state as `[h, c]` or `[h]`, or None for zeros."""
        axes, row_axis = x.dim(), 0 if self.batch_first else 1
        if axes != 3 and axes != 2:
            raise ValueError(self._wrong_input_axes(axes))
        if done is not None:
            done = as_mask("done", done, x, self.batch_first)
        if reset is not None:
            reset = as_mask("reset", reset, x, self.batch_first)
        if given is not None and (given[0].dim() != axes or given[-1].dim() != axes):
            raise RuntimeError(self._wrong_state_axes(given, axes))
        if axes == 2:
            x = x.unsqueeze(row_axis)
            done = None if done is None else done.unsqueeze(row_axis)
            reset = None if reset is None else reset.unsqueeze(row_axis)
            given = None if given is None else [part.unsqueeze(1) for part in given]
        state = self._zeros(x, x.size(row_axis)) if given is None else given

        results = self._attempt(0, x, done, reset, state)
        if results is None and (not self.bidirectional or (done is None and reset is None)):
            out, state = self._run_all_in_torch(x, done, reset, state)
        else:
            if results is None:
                results = self._run_one_in_torch(0, x, done, reset, state)
            if len(self._all_weights) > 1:
                results = self._run_the_rest(results, x, done, reset, state)
            out, state = results
        if axes == 2:
            return out.squeeze(row_axis), [part.squeeze(1) for part in state]
        return out, state

    def _run_the_rest(
        self,
        first: Results,
        x: Tensor,
        done: Tensor | None,
        reset: Tensor | None,
        state: list[Tensor],
    ) -> Results:
        """The other directions and layers, given the results of the first."""
        out, final = first
        finals, step_axis = [final], 1 if self.batch_first else 0
        for index in range(1, len(self._all_weights)):
            if self.bidirectional and index % 2 == 1:
                # Backwards is forwards on a mirror, where an episode's start is its end.
                ends = None if reset is None else reset.flip(step_axis)
                starts = None if done is None else done.flip(step_axis)
                back, final = self._run_one(index, x.flip(step_axis), ends, starts, state)
                out = torch.cat([out, back.flip(step_axis)], dim=-1)
            else:
                x = torch.dropout(out, self.dropout, self.training) if self.dropout > 0 else out
                out, final = self._run_one(index, x, done, reset, state)
            finals.append(final)
        return out, [torch.cat([final[i] for final in finals]) for i in range(len(state))]

    def _run_one(
        self, index: int, x: Tensor, done: Tensor | None, reset: Tensor | None, state: list[Tensor]
    ) -> Results:
        """One layer in one direction. `index` counts them as the state's first axis does."""
        results = self._attempt(index, x, done, reset, state)
        return self._run_one_in_torch(index, x, done, reset, state) if results is None else results

    def _attempt_on_backends(
        self, index: int, x: Tensor, done: Tensor | None, reset: Tensor | None, state: list[Tensor]
    ) -> Results | None:
        count, weights = len(self._all_weights), self._weights(self._all_weights[index])
        shape = x.shape
        expected = (count, shape[0 if self.batch_first else 1], self.hidden_size)
        if index == 0 and not (  # torch's checks are slow, so they get only what may be wrong
            isinstance(shape[2], int)
            and shape[2] == self.input_size
            and x.dtype == weights[0].dtype
            and state[0].shape == expected
            and state[-1].shape == expected
        ):
            self._check(x, state, None)

        own = state if count == 1 else [part[index : index + 1] for part in state]
        return _ops.attempt(self.backend, self._call(weights, x, done, reset, own))

    def _call(
        self,
        weights: list[Any],
        x: Tensor,
        done: Tensor | None,
        reset: Tensor | None,
        state: list[Tensor],
    ) -> Call:
        if not self.bias:
            weights = [*weights[:2], None, None, *weights[2:]]
        c = state[1] if len(state) == 2 else None
        return Call(self.mode.lower(), self.batch_first, x, done, reset, state[0], c, *weights)


class LSTM(RecurrentLayer, nn.LSTM):
    """`torch.nn.LSTM`, whose state never crosses an episode boundary.

    It takes torch's arguments and the keyword `backend`: `"auto"`, or the name of the one backend
    that may serve its calls. Parameters and `state_dict` are torch's.
    """

    @overload
    @overload_method
    def forward(
        self,
        input: Tensor,
        hx: tuple[Tensor, Tensor] | None = None,
        done: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]: ...

    @overload
    @overload_method
    def forward(
        self,
        input: PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        done: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]: ...

    def forward(self, input: Any, hx: Any = None, done: Any = None, reset: Any = None) -> Any:
        """As torch's, with two optional masks shaped like `input` without its features.

        `done[t]` says that an episode ended with step t, and `reset[t]` that step t starts one.
        State that would pass from one episode to the next is zero instead: so `reset[0]` drops
        `hx`, and `done[T - 1]` zeroes the state returned.
        """
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx, done, reset)
        else:
            return self._forward_tensor(input, hx, done, reset)

    def _as_hx(self, state: list[Tensor]) -> tuple[Tensor, Tensor]:
        return state[0], state[1]


class GRU(RecurrentLayer, nn.GRU):
    """`torch.nn.GRU`, whose state never crosses an episode boundary. See `LSTM`."""

    @overload
    @overload_method
    def forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        done: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    @overload_method
    def forward(
        self,
        input: PackedSequence,
        hx: Tensor | None = None,
        done: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[PackedSequence, Tensor]: ...

    def forward(self, input: Any, hx: Any = None, done: Any = None, reset: Any = None) -> Any:
        """See `LSTM.forward`."""
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx, done, reset)
        else:
            return self._forward_tensor(input, hx, done, reset)

    def _as_hx(self, state: list[Tensor]) -> Tensor:
        return state[0]


class RNN(RecurrentLayer, nn.RNN):
    """`torch.nn.RNN`, whose state never crosses an episode boundary. See `LSTM`."""

    # As the GRU's. TorchScript looks overloads up by the class's name, so none is inherited.
    @overload
    @overload_method
    def forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        done: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    @overload_method
    def forward(
        self,
        input: PackedSequence,
        hx: Tensor | None = None,
        done: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[PackedSequence, Tensor]: ...

    def forward(self, input: Any, hx: Any = None, done: Any = None, reset: Any = None) -> Any:
        """See `LSTM.forward`."""
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx, done, reset)
        else:
            return self._forward_tensor(input, hx, done, reset)

    def _as_hx(self, state: list[Tensor]) -> Tensor:
        return state[0]
