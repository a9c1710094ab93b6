"""`TorchLayer`, the base of `LSTM`, `GRU` and `RNN`: stacking, directions and dropout.

`_run` takes a call to the kernels. A script, a `PackedSequence` and a call that no kernel serves go
to torch's own layer instead, through methods that TorchScript compiles.
"""

# Three methods lack the type of their result, which differs by cell, so that TorchScript infers it.
# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN202

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence

from fastrnn import _ops, _torch_private
from fastrnn._kernels import segments, tracers
from fastrnn._kernels.boundaries import mirrored
from fastrnn._kernels.contract import Call
from fastrnn._layers import arguments
from fastrnn._layers.base import Layer
from fastrnn._ops import choice

Hx = Tensor | tuple[Tensor, Tensor] | None
Mask = Tensor | None


class TorchLayer(Layer, nn.RNNBase):
    def __init__(self, *args: Any, backend: str = "auto", **kwargs: Any) -> None:
        choice.check_name(backend)
        super().__init__(*args, **kwargs)
        self.backend = backend

    @property
    def state_layers(self) -> int:  # type: ignore[override]
        return self.num_layers * (2 if self.bidirectional else 1)

    @property
    def state_sizes(self) -> list[int]:  # type: ignore[override]
        if self.mode != "LSTM":
            return [self.hidden_size]
        return [self.proj_size if self.proj_size > 0 else self.hidden_size, self.hidden_size]

    def extra_repr(self) -> str:
        backend = "" if self.backend == "auto" else f", backend={self.backend!r}"
        return super().extra_repr() + backend

    def _run(self, input: Any, hx: Any, done: Mask, reset: Mask) -> Any:
        """Runs each layer and direction on the backend that `_ops.run` picks for it."""
        if isinstance(input, fx.Proxy):
            return self._as_node(input, hx, done, reset)
        # Once Dynamo has broken its graph at this layer, it would compile each helper by itself.
        # `torch.compiler.disable` takes a second to import, and would forbid a whole graph too.
        stays = torch.compiler.is_dynamo_compiling() or _torch_private.MISSING
        dynamo = None if stays else _torch_private.set_eval_frame(None)
        try:
            if isinstance(input, PackedSequence):
                return self._run_packed(input, hx, done, reset)
            if not isinstance(input, Tensor):
                arguments.check_tensor("input", input)
            name, first = self.mode.split("_")[0], self.batch_first
            given = None if hx is None else arguments.unpack_state(name, 1 + (name == "LSTM"), hx)
            x, given, done, reset = arguments.batched(name, input, given, done, reset, first)
            state = given or self._zeros(x, x.size(0 if first else 1))
            weights, stacked = self._weights(), None
            if self.num_layers > 1 and self._is_a_plain_stack():
                call = self._call_of(None, x, done, reset, state, weights)
                stacked = _ops.run_stack(self.backend, call, weights[4:])
            (out, final), finals = stacked or (x, state), []
            for index in range(0 if stacked else len(self._all_weights)):
                backwards = self.bidirectional and index % 2 == 1
                if index and not backwards:
                    x = torch.dropout(out, self.dropout, self.training) if self.dropout else out
                steps = mirrored(x, done, reset, first) if backwards else (x, done, reset)
                call = self._call_of(index, *steps, state, weights)
                results = _ops.run(self.backend, call)
                if results is None and index == 0:
                    out, final = segments.run_stack(self._stack(), x, done, reset, state)
                    break
                y, final = results or _ops.run_in_torch(call)
                out = torch.cat([out, y.flip(int(first))], -1) if backwards else y
                finals.append(final)
            if len(finals) > 1:
                final = [torch.cat(parts) for parts in zip(*finals, strict=True)]
            if input.dim() == 2:
                out, final = arguments.unbatched(out, final, first)
            return out, final[0] if len(final) == 1 else tuple(final)
        finally:
            if dynamo is not None:
                _torch_private.set_eval_frame(dynamo)

    def _is_a_plain_stack(self) -> bool:
        """Tells whether each layer's output is the next one's input as it is."""
        return not (self.bidirectional or self.proj_size or (self.dropout and self.training))

    def _call_of(
        self,
        index: int | None,
        x: Tensor,
        done: Mask,
        reset: Mask,
        state: list[Tensor],
        weights: list[Any],
    ) -> Call:
        """Describes one layer in one direction, counted as along the state's first axis.

        With no index, it describes the first layer, but with the states of all layers.
        """
        count = len(self._all_weights)
        shape = x.shape
        expected = (count, shape[0 if self.batch_first else 1], self.hidden_size)
        if not index and not (  # torch's checks are slow, so they get only what may be wrong
            isinstance(shape[2], int)
            and shape[2] == self.input_size
            and x.dtype == weights[0].dtype
            and state[0].shape == expected
            and state[-1].shape == expected
        ):
            self._check(x, state, None)
        own = state if count == 1 or index is None else [part[index : index + 1] for part in state]
        if count > 1:
            each = len(weights) // count
            weights = weights[(index or 0) * each : (index or 0) * each + each]
        c = own[1] if len(own) == 2 else None
        return Call(self.mode.lower(), self.batch_first, x, done, reset, own[0], c, *weights)

    def _weights(self) -> list[Any]:
        """Reads the weights of all layers and directions, with None for absent biases.

        It reads them afresh, since they may be computed or swapped. `getattr` alone is slow.
        """
        parameters, weights = self._parameters, []
        for names in self._all_weights:
            for name in names:
                weights.append(parameters[name] if name in parameters else getattr(self, name))
                if not self.bias and name == names[1]:
                    weights += None, None
        return weights

    def _weights_for_torch(self) -> list[Tensor]:
        """Returns the weights that exist, which on a GPU lie in the one buffer that cuDNN wants."""
        weights = [weight for weight in self._weights() if weight is not None]
        if weights[0].is_cuda:
            self._update_flat_weights()
        return weights

    # TorchScript compiles the methods from here on.

    def _run_scripted(self, input: Tensor, hx: Hx, done: Mask, reset: Mask):
        self._check_torch_may_serve("a scripted module")
        name, first = self.mode.split("_")[0], self.batch_first
        x, given, done, reset = arguments.batched(
            name, input, self._as_list(hx), done, reset, first
        )
        state = self._zeros(x, x.size(0 if first else 1)) if given is None else given
        self._check(x, state, None)
        out, state = segments.run_stack(self._stack(), x, done, reset, state)
        if input.dim() == 2:
            out, state = arguments.unbatched(out, state, first)
        return out, self._as_hx(state)

    def _run_packed(self, input: PackedSequence, hx: Hx, done: Mask, reset: Mask):
        if done is not None or reset is not None:
            raise ValueError(
                "expected a tensor as the input that goes with done or reset, found a "
                "PackedSequence: pad it with torch.nn.utils.rnn.pad_packed_sequence"
            )
        self._check_torch_may_serve("a PackedSequence")
        data, sizes, order, undo = input
        given = self._as_list(hx)
        state = self._zeros(data, int(sizes[0])) if given is None else given
        self._check(data, state, sizes)
        if order is not None:
            state = [part.index_select(1, order) for part in state]
        out, state = segments.run_packed(self._stack(), data, sizes, state)
        if undo is not None:
            state = [part.index_select(1, undo) for part in state]
        return PackedSequence(out, sizes, order, undo), self._as_hx(state)

    def _as_hx(self, state: list[Tensor]):
        if hasattr(self, "get_expected_cell_size"):  # an LSTM, as TorchScript can tell in advance
            return state[0], state[1]
        else:
            return state[0]

    def _as_list(self, hx: Hx) -> list[Tensor] | None:
        if hx is None:
            return None
        if not torch.jit.is_scripting():  # whose compiler has checked the type
            return arguments.unpack_state(self.mode.split("_")[0], 1 + (self.mode == "LSTM"), hx)
        return [hx] if isinstance(hx, Tensor) else [hx[0], hx[1]]

    def _stack(self) -> segments.Stack:
        """Returns all layers, as torch's own function takes them."""
        train, dropout = self.training, self.dropout if self.training else 0.0
        if torch.jit.is_scripting():
            weights: list[Tensor] = self._flat_weights  # type: ignore[assignment]
        else:
            weights = self._weights_for_torch()
            train = train or segments.expects_backward()
        cell, layers, both = self.mode.lower(), self.num_layers, bool(self.bidirectional)
        return segments.Stack(
            cell, weights, self.bias, layers, dropout, train, both, self.batch_first
        )

    def _check_torch_may_serve(self, what: str) -> None:
        if self.backend != "auto" and self.backend != "reference":
            raise RuntimeError(f"backend '{self.backend}' cannot serve {what}: use backend='auto'")

    def _check(self, x: Tensor, state: list[Tensor], sizes: Tensor | None) -> None:
        """Runs torch's own checks, so that its users get the errors that they know."""
        if not torch.jit.is_scripting():
            if tracers.in_strict_export():
                return  # torch 2.5's cannot follow them
            if x.dtype != getattr(self._flat_weights[0], "dtype", None):
                self._update_flat_weights()  # which those checks read, and which may be stale
        self.check_forward_args(x, self._as_hx(state), sizes)


def serving(layer: Layer, steps: int, rows: int) -> str:
    """Names the backend that trains a layer on such sequences, or "segments" for torch's layer."""
    if not isinstance(layer, TorchLayer):
        return layer._serving(steps, rows)
    shape = (rows, steps) if layer.batch_first else (steps, rows)
    x = next(layer.parameters()).new_zeros(*shape, layer.input_size)
    call = layer._call_of(0, x, None, None, layer._zeros(x, rows), layer._weights())
    return _ops.serving(layer.backend, call)
