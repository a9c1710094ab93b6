"""rl_games' `Runner`, on fastrnn's layers. Needs the extra `fastrnn[rl-games]`."""

from typing import Any

from torch import Tensor, nn

from fastrnn._rl.adapters import decline, serve_layer, serve_wrappers

try:
    from rl_games import torch_runner
    from rl_games.common.layers import recurrent
    from rl_games.common.object_factory import ObjectFactory
except ImportError as error:
    raise ImportError(
        "fastrnn.rl_games needs rl_games: install fastrnn with its [rl-games] extra"
    ) from error

__all__ = ["Runner"]


class Runner(torch_runner.Runner):
    """Its agents and players reset inside the layer, where rl_games cuts a sequence at each end."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.algo_factory.__class__ = self.player_factory.__class__ = _Factory


class _Factory(ObjectFactory):
    """Adapts whatever it builds, so also the agents and players that a user registers."""

    def create(self, name: str, **kwargs: Any) -> Any:
        agent = super().create(name, **kwargs)
        _adapt(agent, "the network")
        _adapt(getattr(agent, "central_value_net", None), "the central value")
        return agent


def _adapt(owner: Any, title: str) -> None:
    """`owner` is an agent, a player, or a central value's trainer."""
    model = getattr(owner, "model", None)
    if not isinstance(model, nn.Module):
        return
    is_recurrent = any(isinstance(part, nn.RNNBase) for part in model.modules())
    length = getattr(owner, "seq_length", 1)
    if is_recurrent and 1 < length == getattr(owner, "minibatch_size", None):
        reason = (
            f"expected a minibatch_size above seq_length, found {length} for both; in a "
            "minibatch of one sequence, rl_games overlooks the episodes' ends"
        )
        decline(model, title, "rl_games", reason)
    else:
        serve_wrappers(model, _RnnWithDones, title, "rl_games")


class _RnnWithDones(recurrent.RnnWithDones):
    def forward(
        self, input: Tensor, states: Any, done_masks: Tensor | None = None, *rest: Any, **named: Any
    ) -> Any:
        """`done_masks` is `[T, B, 1]`, and marks first steps. rl_games ignores the rest too."""
        # The layer may have been replaced since it was served.
        if done_masks is None or not serve_layer(self.rnn, "a network's layer", "rl_games"):
            return super().forward(input, states, done_masks, *rest, **named)
        return self.rnn(input, states, reset=done_masks)


_LSTMWithDones = _GRUWithDones = _RnnWithDones  # pickled networks name these
