"""`Layer`, the base of every layer. The mixin, the agents and the exporter use only this class."""

from typing import Any

from torch import Tensor, fx, nn

from fastrnn._layers import arguments


class Layer(nn.Module):
    """A recurrent layer that takes `done` and `reset`.

    A subclass sets the attributes below, and writes `_unroll`. `LSTM`, `GRU` and `RNN` write a
    `forward` of their own instead.
    """

    backend: str
    batch_first: bool
    bidirectional: bool
    # Each part of the state is `[state_layers, B, S]`, with an S from `state_sizes`.
    state_layers: int
    state_sizes: list[int]

    def forward(self, input: Any, hx: Any = None, done: Any = None, reset: Any = None) -> Any:
        """Runs the layer over a sequence, and returns the outputs and the final state.

        `input` is `[T, B, I]`, or `[B, T, I]` under `batch_first`, or `[T, I]`. A state is one
        tensor, or a tuple where it has several parts, and `hx=None` stands for zeros. The masks are
        those of `LSTM.forward`.
        """
        if isinstance(input, fx.Proxy):
            return self._as_node(input, hx, done, reset)
        arguments.check_tensor("input", input)
        name, sizes = type(self).__name__, self.state_sizes
        state = None if hx is None else arguments.unpack_state(name, len(sizes), hx)
        x, state, done, reset = arguments.batched(name, input, state, done, reset, self.batch_first)
        if x.shape[int(self.batch_first)] == 0:
            raise ValueError(f"expected at least one step, found an input of {list(input.shape)}")
        rows = x.shape[int(not self.batch_first)]
        if state is None:  # an input of tokens does not tell the dtype
            state = self._zeros(x if x.is_floating_point() else next(self.parameters(), x), rows)
        expected = [[self.state_layers, rows, size] for size in sizes]
        if (found := [list(part.shape) for part in state]) != expected:
            raise ValueError(f"expected the {name}'s hx of shapes {expected}, found {found}")
        out, state = self._unroll(x, state, done, reset)
        if input.dim() == 2:
            out, state = arguments.unbatched(out, state, self.batch_first)
        return out, state[0] if len(state) == 1 else tuple(state)

    def _unroll(
        self, x: Tensor, state: list[Tensor], done: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Computes the outputs and the final state, from arguments that are checked and batched."""
        raise NotImplementedError

    def _serving(self, steps: int, rows: int) -> str:
        """Names the backend that trains the layer on such sequences."""
        return self.backend

    def _zeros(self, like: Tensor, rows: int) -> list[Tensor]:
        count, sizes = self.state_layers, self.state_sizes
        if min(sizes) == max(sizes):
            return [like.new_zeros([count, rows, sizes[0]])] * len(sizes)  # one launch for h and c
        return [like.new_zeros([count, rows, size]) for size in sizes]

    def __prepare_scriptable__(self) -> "Layer":
        """Refuses `torch.jit.script`, unless the layer has a `forward` of its own."""
        if type(self).forward is not Layer.forward:
            return self
        raise TypeError(
            f"torch.jit.script cannot compile {type(self).__name__}: use torch.jit.trace, "
            "torch.export or fastrnn.skrl.export_policy"
        )

    def _as_node(self, x: Any, *rest: Any) -> Any:
        """Records the call as one node, as `torch.fx` does by itself for torch's layers."""
        return x.tracer.create_proxy("call_module", x.tracer.path_of_module(self), (x, *rest), {})
