"""The module that wraps rsl_rl's recurrent layer and holds its state."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastrnn._rl.adapters import decline, serve_layer
from fastrnn.rsl_rl import _versions

State = Tensor | tuple[Tensor, ...]  # each tensor is [layers, B, H]


def parts(state: State) -> tuple[Tensor, ...]:
    return (state,) if isinstance(state, Tensor) else tuple(state)


def each(state: State, function: Callable[[Tensor], Tensor]) -> State:
    return function(state) if isinstance(state, Tensor) else tuple(map(function, state))


class Memory(_versions.Memory):
    """rsl_rl's recurrent module, which trains on whole rows even if given padded episodes.

    `forward` keeps rsl_rl's signature, which has no `done`. Callers set the mask through `told`.
    """

    _done: Tensor | None = None  # [T, B, 1], while the input is whole rows
    has_trained = False

    def forward(
        self,
        input: Tensor,
        masks: Tensor | None = None,
        hidden_state: Any = None,
        hidden_states: Any = None,  # its name in older versions
    ) -> Any:
        state = hidden_states if hidden_state is None else hidden_state
        if state is None:
            if self._done is None:
                return super().forward(input, masks)
            return self._advance(input, self._done)
        self.has_trained = True
        if self._done is None:
            if masks is None:
                return super().forward(input, masks, state)
            return self._join_episodes(input, masks, state)
        out = self.rnn(input, state, self._done)[0]
        # Only a user's model gets masks. Its views and noise may depend on rsl_rl's strides.
        return out if masks is None else out.transpose(0, 1).contiguous().transpose(0, 1)

    def leave_padding(self, reason: str) -> None:
        decline(self, "the padding of episodes", "rsl_rl", reason)

    def _advance(self, input: Tensor, done: Tensor) -> Any:
        """Runs T steps that arrive as one batch of `[T * B, I]`, and keeps the final state."""
        steps = input.unflatten(0, done.shape[:2])
        out, state = self.rnn(steps, getattr(self, _versions.STATE), done)
        dtype = next(self.rnn.parameters()).dtype  # since acting has no autocast
        setattr(self, _versions.STATE, each(state, lambda part: part.to(dtype)))
        return out.flatten(0, 1).unsqueeze(0)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _join_episodes(self, input: Tensor, masks: Tensor, state: State) -> Any:
        """Joins padded episodes `[T, N, I]` into the rows that they came from, and runs those."""
        if not serve_layer(self.rnn, "a memory's layer", "rsl_rl"):
            return super().forward(input, masks, state)
        episode, step = masks.T.nonzero().T.unflatten(1, (-1, len(masks))).mT  # each is [T, B]
        reset = step == 0
        reset[0] = False
        later, reason = episode[reset], None
        if step[0].any() | ((step.diff(dim=0) != 1) & ~reset[1:]).any():
            reason = "expected whole episodes in the order of their rows, found other masks"
        elif torch.cat([part[:, later].flatten() for part in parts(state)]).any():
            reason = "expected episodes to start from a state of zeros, found another"
        if reason:
            self.leave_padding(reason)
        if reason or any(part.requires_grad for part in parts(state)):  # zeros have gradients too
            return super().forward(input, masks, state)

        def add_mask(layer: Any, arguments: Any, keywords: Any) -> Any:
            return arguments, keywords | {"reset": reset}

        first = each(state, lambda part: part[:, episode[0]])
        with self.rnn.register_forward_pre_hook(add_mask, with_kwargs=True):
            return super().forward(input[step, episode], torch.ones_like(reset), first)


@contextlib.contextmanager
def told(memories: list[Memory]) -> Iterator[Callable[[Tensor | None], None]]:
    """Yields a function that tells the memories where episodes end in the rows that come next."""

    def tell(done: Tensor | None) -> None:
        for memory in memories:
            memory._done = done

    try:
        yield tell
    finally:
        tell(None)
