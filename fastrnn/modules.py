"""`LSTM` and `GRU`: torch's modules, with layers, directions and layouts around the backends."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastrnn import _backends
from fastrnn._backends import segments
from fastrnn._backends.contract import Call
from fastrnn._boundaries import closed_boundaries
from fastrnn._checks import check_tensor, unpack_state

__all__ = ["GRU", "LSTM"]


class _Resettable(nn.RNNBase):
    """What both modules add to torch's."""

    backend: str

    def __init__(self, *args: Any, backend: str = "auto", **kwargs: Any) -> None:
        _backends.check_name(backend)
        super().__init__(*args, **kwargs)
        self.backend = backend

    def extra_repr(self) -> str:
        backend = "" if self.backend == "auto" else f", backend={self.backend!r}"
        return super().extra_repr() + backend

    def _state_sizes(self) -> tuple[int, ...]:
        """The widths of h and, in an LSTM, c."""
        if self.mode == "GRU":
            return (self.hidden_size,)
        return (self.proj_size or self.hidden_size, self.hidden_size)

    def _run(
        self, x: Tensor | PackedSequence, hx: Any, done: Tensor | None, reset: Tensor | None
    ) -> tuple[Any, Any]:
        if isinstance(x, PackedSequence):
            return self._run_packed(x, hx, masked=done is not None or reset is not None)
        check_tensor("input", x)
        if x.dim() not in (2, 3):
            raise ValueError(f"{self.mode}: Expected input to be 2D or 3D, got {x.dim()}D instead")
        self._update_flat_weights()

        closed = closed_boundaries(x, done, reset, self.batch_first)
        batched, row_axis = x.dim() == 3, 0 if self.batch_first else 1
        if not batched:
            x = x.unsqueeze(row_axis)
        state = self._initial_state(x, hx, batched)
        self.check_forward_args(x, state if self.mode == "LSTM" else state[0], None)  # type: ignore[arg-type]

        out, state = self._run_layers(x, closed, state)
        if not batched:
            out, state = out.squeeze(row_axis), tuple(part.squeeze(1) for part in state)
        return out, state if self.mode == "LSTM" else state[0]

    def _run_packed(self, x: PackedSequence, hx: Any, masked: bool) -> tuple[Any, Any]:
        if masked:
            raise ValueError(
                "expected a tensor as the input that goes with done or reset, found a "
                "PackedSequence: pad it with torch.nn.utils.rnn.pad_packed_sequence"
            )
        if self.backend not in ("auto", "reference"):
            raise RuntimeError(
                f"backend {self.backend!r} cannot serve a PackedSequence: use backend='auto'"
            )
        return super().forward(x, hx)  # type: ignore[no-any-return]

    def _initial_state(self, x: Tensor, hx: Any, batched: bool) -> tuple[Tensor, ...]:
        """Each part is `[layers * directions, B, H]`."""
        if hx is None:
            layers, rows, _ = self.get_expected_hidden_size(x, None)
            return tuple(x.new_zeros(layers, rows, size) for size in self._state_sizes())
        state = unpack_state(self.mode.lower(), hx)
        axes = 3 if batched else 2
        if any(part.dim() != axes for part in state):
            found = ", ".join(f"{part.dim()}-D" for part in state)
            names, found = (
                ("hx and cx", f"({found}) tensors") if state[1:] else ("hx", f"{found} tensor")
            )
            raise RuntimeError(
                f"For {'batched' if batched else 'unbatched'} {axes}-D input, {names} should also "
                f"be {axes}-D but got {found}"
            )
        return state if batched else tuple(part.unsqueeze(1) for part in state)

    def _run_layers(
        self, x: Tensor, closed: Tensor | None, state: tuple[Tensor, ...]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        if self.num_layers > 1 and not self.bidirectional:
            first = self._call(0, x, closed, state)
            if _backends.serving(self.backend, first) == "segments":  # which takes them all at once
                weights: list[Any] = self._flat_weights
                return segments.run_stack(first, state, weights, self.dropout * self.training)

        directions, step_axis = 1 + self.bidirectional, int(self.batch_first)
        finals = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                x = nn.functional.dropout(x, self.dropout, self.training)
            out, final = _backends.run(
                self.backend, self._call(layer * directions, x, closed, state)
            )
            finals.append(final)
            if self.bidirectional:
                # A boundary is the same from either side, so backwards is forwards on a mirror.
                mirrored = None if closed is None else closed.flip(0)
                call = self._call(2 * layer + 1, x.flip(step_axis), mirrored, state)
                back, final = _backends.run(self.backend, call)
                finals.append(final)
                out = torch.cat([out, back.flip(step_axis)], dim=-1)
            x = out
        if len(finals) == 1:  # no copy, and yet no view, which `detach_` would refuse
            return x, tuple(torch.ops.aten._unsafe_view(p, (1, *p.shape)) for p in finals[0])
        return x, tuple(torch.stack(parts) for parts in zip(*finals, strict=True))

    def _call(
        self, index: int, x: Tensor, closed: Tensor | None, state: tuple[Tensor, ...]
    ) -> Call:
        count = len(self._all_weights[index])
        weights: list[Any] = self._flat_weights[index * count : (index + 1) * count]
        return Call(
            cell=self.mode.lower(),
            batch_first=self.batch_first,
            x=x,
            closed=closed,
            h=state[0][index],
            c=state[1][index] if self.mode == "LSTM" else None,
            weight_ih=weights[0],
            weight_hh=weights[1],
            bias_ih=weights[2] if self.bias else None,
            bias_hh=weights[3] if self.bias else None,
            weight_hr=weights[-1] if self.proj_size else None,
        )


class LSTM(_Resettable, nn.LSTM):
    """`torch.nn.LSTM`, whose state never crosses an episode boundary.

    It takes torch's arguments and the keyword `backend`: `"auto"`, or the name of the one backend
    that may serve its calls. Parameters and `state_dict` are torch's.
    """

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        done: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """As torch's, with two optional masks shaped like `input` without its features.

        `done[t]` says that an episode ended with step t, and `reset[t]` that step t starts one.
        State that would pass from one episode to the next is zero instead: so `reset[0]` drops
        `hx`, and `done[T - 1]` zeroes the state returned.
        """
        return self._run(input, hx, done, reset)


class GRU(_Resettable, nn.GRU):
    """`torch.nn.GRU`, whose state never crosses an episode boundary. See `LSTM`."""

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        done: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """See `LSTM.forward`."""
        return self._run(input, hx, done, reset)
