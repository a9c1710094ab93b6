"""`Recurrent`, the base for a cell of the user's own."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrnn._kernels import reference
from fastrnn._layers.base import Layer


class Recurrent(Layer):
    """The base of a recurrent layer whose step you write in plain torch, as the method `step`.

    The layer is called as fastrnn's others are, `layer(input, hx, done, reset)`, under the same
    mask rule. Its state is one tensor `[1, B, S]`, or a tuple where it has several parts.

    The steps run in a Python loop, at about the speed of a loop over `nn.GRUCell`. `torch.fx`
    records the layer as one node. `torch.compile`, `torch.export` and a trace unroll it for the
    example's T, and `torch.jit.script` refuses it. Under the skrl mixin, compile it in place, with
    `layer.compile()`.

    Args:
        state_sizes: the width S of each part of the state, such as `[hidden]`.
        batch_first: whether the input, the masks and the output are `[B, T, ...]`.

    Example:
        >>> import torch, fastrnn
        >>> class Leaky(fastrnn.Recurrent):
        ...     def __init__(self, inputs, hidden):
        ...         super().__init__(state_sizes=[hidden])
        ...         self.linear = torch.nn.Linear(inputs, hidden)
        ...     def step(self, x, state):
        ...         h = 0.9 * state[0] + 0.1 * self.linear(x)
        ...         return h, [h]
        >>> out, h = Leaky(6, 32)(torch.randn(16, 4, 6), done=torch.rand(16, 4) < 0.1)
        >>> out.shape, h.shape
        (torch.Size([16, 4, 32]), torch.Size([1, 4, 32]))
    """

    backend, bidirectional, state_layers = "reference", False, 1

    def __init__(self, state_sizes: Sequence[int], batch_first: bool = False) -> None:
        super().__init__()
        try:
            sizes = [operator.index(size) for size in state_sizes]
        except TypeError:
            sizes = []
        if min(sizes, default=0) < 1:
            raise ValueError(
                f"expected state_sizes to list positive widths, such as [64], found {state_sizes!r}"
            )
        self.state_sizes, self.batch_first = sizes, batch_first

    def step(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Computes one step. It must treat each row by itself, with no BatchNorm or dropout.

        Args:
            x: the step's input, `[B, I]`.
            state: a list with a tensor of `[B, S]` for each S in `state_sizes`.

        Returns:
            The output, of B rows and any width, and the new state as such a list.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(self, x, state)")

    def _unroll(
        self, x: Tensor, state: list[Tensor], done: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        def step(x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            # The cell may write to its state, which may be the caller's or an earlier output.
            if done is None and reset is None:  # a mask makes copies by itself
                state = [part.clone() for part in state]
            return self._checked_step(x, state)

        state = [part[0] for part in state]
        out, state = reference.loop(step, x, state, done, reset, self.batch_first)
        return out, [torch.stack([part]) for part in state]

    def _checked_step(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Calls `step`, and refuses results of a shape that the mask would silently broadcast."""
        expected = [list(part.shape) for part in state]
        returned = self.step(x, state)
        match found := _shapes(returned):
            case [[rows, *_], parts] if rows == x.shape[0] and parts == expected:
                return returned[0], list(returned[1])
        raise ValueError(
            f"expected {type(self).__name__}.step to return an output of {x.shape[0]} rows and a "
            f"list of states of shapes {expected}, as in `return h, [h]`, found {found}"
        )


def _shapes(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_shapes(part) for part in value]
    return list(value.shape) if isinstance(value, Tensor) else value
