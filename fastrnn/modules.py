"""`LSTM` and `GRU`: torch's modules, with layers, directions and layouts around the backends.

TorchScript compiles `forward` and what it calls, except where `is_scripting` rules a branch out.
"""

from typing import Any, overload

import torch
from torch import Tensor, fx, nn
from torch._jit_internal import _overload_method
from torch.nn.utils.rnn import PackedSequence

from fastrnn import _backends
from fastrnn._backends import segments, watchers
from fastrnn._backends.contract import Call
from fastrnn._boundaries import closed_boundaries
from fastrnn._checks import check_tensor, unpack_state

__all__ = ["GRU", "LSTM"]

_set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
_unsafe_view = torch.ops.aten._unsafe_view.default


class _Resettable(nn.RNNBase):
    """What both modules add to torch's. A state is `[h, c]` or `[h]`."""

    backend: str

    def __init__(self, *args: Any, backend: str = "auto", **kwargs: Any) -> None:
        _backends.check_name(backend)
        super().__init__(*args, **kwargs)
        self.backend = backend

    def extra_repr(self) -> str:
        backend = "" if self.backend == "auto" else f", backend={self.backend!r}"
        return super().extra_repr() + backend

    def _state_sizes(self) -> list[int]:
        """The widths of h and, in an LSTM, c."""
        if self.mode == "GRU":
            return [self.hidden_size]
        return [self.proj_size if self.proj_size > 0 else self.hidden_size, self.hidden_size]

    def _as_hx(self, state: list[Tensor]) -> Any:
        """A state as `forward` takes and returns it."""
        raise NotImplementedError

    def _forward(self, x: Any, hx: Any, done: Tensor | None, reset: Tensor | None) -> Any:
        """`forward`, anywhere but in a script."""
        if isinstance(x, fx.Proxy):  # one node, which fx grants unasked only to torch's modules
            path = x.tracer.path_of_module(self)  # type: ignore[attr-defined]
            return x.tracer.create_proxy("call_module", path, (x, hx, done, reset), {})

        run: Any = self._run_packed if isinstance(x, PackedSequence) else self._run
        # Once Dynamo has broken its graph at this layer, it would compile each helper by itself.
        # `torch.compiler.disable` takes a second to import, and would forbid a whole graph too.
        compiler = None if torch.compiler.is_dynamo_compiling() else _set_eval_frame(None)
        try:
            given = None if hx is None else unpack_state(self.mode.lower(), hx)
            out, state = run(x, given, done, reset)
            return out, self._as_hx(state)
        finally:
            if compiler is not None:
                _set_eval_frame(compiler)

    def _run(
        self, x: Tensor, given: list[Tensor] | None, done: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        if torch.jit.is_scripting():
            self._check_torch_may_serve("a scripted module")
        else:
            check_tensor("input", x)
        batched, row_axis = x.dim() == 3, 0 if self.batch_first else 1
        if not batched and x.dim() != 2:
            raise ValueError(f"{self.mode}: Expected input to be 2D or 3D, got {x.dim()}D instead")

        closed = closed_boundaries(x, done, reset, self.batch_first)
        if not batched:
            x = x.unsqueeze(row_axis)
        state = self._initial_state(x, given, batched)
        self._check(x, state, None)

        out, state = self._run_layers(x, closed, state)
        if batched:
            return out, state
        return out.squeeze(row_axis), [part.squeeze(1) for part in state]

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
            if torch.compiler.is_dynamo_compiling() and watchers.active() == watchers.EXPORT:
                return  # torch 2.5's strict export cannot follow them
            if x.dtype != getattr(self._flat_weights[0], "dtype", None):
                self._update_flat_weights()  # which those checks read, and which may be stale
        self.check_forward_args(x, self._as_hx(state), sizes)

    def _zeros(self, x: Tensor, rows: int) -> list[Tensor]:
        count = self.num_layers * (2 if self.bidirectional else 1)
        return [x.new_zeros([count, rows, size]) for size in self._state_sizes()]

    def _initial_state(self, x: Tensor, given: list[Tensor] | None, batched: bool) -> list[Tensor]:
        """Each part is `[layers * directions, B, H]`."""
        if given is None:
            return self._zeros(x, x.size(0 if self.batch_first else 1))
        axes = 3 if batched else 2
        if given[0].dim() != axes or given[-1].dim() != axes:
            kind, names = "batched" if batched else "unbatched", "hx"
            found = f"{given[0].dim()}-D tensor"
            if len(given) == 2:
                names, found = "hx and cx", f"({given[0].dim()}-D, {given[1].dim()}-D) tensors"
            raise RuntimeError(
                f"For {kind} {axes}-D input, {names} should also be {axes}-D but got {found}"
            )
        return given if batched else [part.unsqueeze(1) for part in given]

    def _run_layers(
        self, x: Tensor, closed: Tensor | None, state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        torch_takes_all = closed is None or not self.bidirectional
        if torch.jit.is_scripting():
            if torch_takes_all:
                return segments.run_stack(self._stack(), x, closed, state)
            out, final = self._run_layer(0, x, closed, state)
        else:
            call = self._call(0, x, closed, state)
            name = _backends.serving(self.backend, call)
            # Under autocast, torch's layer would choose a dtype of its own.
            if torch_takes_all and name == "segments" and not _backends.autocast_dtype(call):
                return segments.run_stack(self._stack(), x, closed, state)
            out, final = _backends.run(self.backend, call, name)
            if len(self._all_weights) == 1:
                return out, [_with_layer_axis(part) for part in final]

        finals, step_axis = [final], 1 if self.batch_first else 0
        for index in range(1, len(self._all_weights)):
            if self.bidirectional and index % 2 == 1:
                # A boundary is the same from either side, so backwards is forwards on a mirror.
                mirrored = None if closed is None else closed.flip(0)
                back, final = self._run_layer(index, x.flip(step_axis), mirrored, state)
                out = torch.cat([out, back.flip(step_axis)], dim=-1)
            else:
                x = torch.dropout(out, self.dropout, self.training) if self.dropout > 0 else out
                out, final = self._run_layer(index, x, closed, state)
            finals.append(final)
        return out, [torch.stack([final[i] for final in finals]) for i in range(len(state))]

    def _run_layer(
        self, index: int, x: Tensor, closed: Tensor | None, state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """One layer in one direction. The parts of its final state are `[B, H]`."""
        if torch.jit.is_scripting():
            count = len(self._all_weights[index])
            weights = self._stack().weights[index * count : (index + 1) * count]
            stack = segments.Stack(
                weights, self.bias, 1, 0.0, self.training, False, self.batch_first
            )
            out, final = segments.run_stack(stack, x, closed, [p[index : index + 1] for p in state])
            return out, [part[0] for part in final]
        else:
            return _backends.run(self.backend, self._call(index, x, closed, state))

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
            weights,
            self.bias,
            self.num_layers,
            dropout,
            train,
            bool(self.bidirectional),
            self.batch_first,
        )

    def _weights(self, names: list[str]) -> list[Any]:
        """Read afresh, since they may be computed or swapped. `getattr` is slow on a parameter."""
        parameters = self._parameters
        return [parameters[name] if name in parameters else getattr(self, name) for name in names]

    def _call(self, index: int, x: Tensor, closed: Tensor | None, state: list[Tensor]) -> Call:
        weights = self._weights(self._all_weights[index])
        if not self.bias:
            weights[2:2] = None, None
        cell, c = ("lstm", state[1][index]) if len(state) == 2 else ("gru", None)
        return Call(cell, self.batch_first, x, closed, state[0][index], c, *weights)


def _with_layer_axis(part: Tensor) -> Tensor:
    """No copy, and yet no view, which `detach_` would refuse. ONNX knows no such op."""
    if torch.jit.is_tracing():
        return part.unsqueeze(0)
    return _unsafe_view(part, (1, *part.shape))  # type: ignore[no-any-return]


class LSTM(_Resettable, nn.LSTM):
    """`torch.nn.LSTM`, whose state never crosses an episode boundary.

    It takes torch's arguments and the keyword `backend`: `"auto"`, or the name of the one backend
    that may serve its calls. Parameters and `state_dict` are torch's.
    """

    @overload
    @_overload_method
    def forward(
        self,
        input: Tensor,
        hx: tuple[Tensor, Tensor] | None = None,
        done: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]: ...

    @overload
    @_overload_method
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
        if not torch.jit.is_scripting():
            return self._forward(input, hx, done, reset)
        given = None if hx is None else [hx[0], hx[1]]
        if isinstance(input, PackedSequence):
            packed, state = self._run_packed(input, given, done, reset)
            return packed, self._as_hx(state)
        else:
            out, state = self._run(input, given, done, reset)
            return out, self._as_hx(state)

    def _as_hx(self, state: list[Tensor]) -> tuple[Tensor, Tensor]:
        return state[0], state[1]


class GRU(_Resettable, nn.GRU):
    """`torch.nn.GRU`, whose state never crosses an episode boundary. See `LSTM`."""

    @overload
    @_overload_method
    def forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        done: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    @_overload_method
    def forward(
        self,
        input: PackedSequence,
        hx: Tensor | None = None,
        done: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[PackedSequence, Tensor]: ...

    def forward(self, input: Any, hx: Any = None, done: Any = None, reset: Any = None) -> Any:
        """See `LSTM.forward`."""
        if not torch.jit.is_scripting():
            return self._forward(input, hx, done, reset)
        given = None if hx is None else [hx]
        if isinstance(input, PackedSequence):
            packed, state = self._run_packed(input, given, done, reset)
            return packed, self._as_hx(state)
        else:
            out, state = self._run(input, given, done, reset)
            return out, self._as_hx(state)

    def _as_hx(self, state: list[Tensor]) -> Tensor:
        return state[0]
