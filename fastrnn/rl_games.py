"""rl_games' `Runner`, on fastrnn's layers. Needs the extra `fastrnn[rl-games]`."""

from typing import Any

from torch import Tensor, nn

from fastrnn._convert import convert
from fastrnn._rl.adapters import decline, objection, recurrent_layers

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
    for name, layer in recurrent_layers(model).items() if isinstance(model, nn.Module) else ():
        wrapper = model.get_submodule(name.rpartition(".")[0])  # type: ignore[union-attr]
        if reason := _objection(owner, wrapper) or objection(layer):
            decline(f"{title}'s {name}", "rl_games", reason)
        else:
            convert(layer)
            wrapper.__class__ = _OURS.get(type(wrapper), type(wrapper))


def _objection(owner: Any, wrapper: nn.Module) -> str | None:
    if type(wrapper) not in (*_OURS, *_OURS.values()):
        found = type(wrapper).__name__
        return f"expected it in an LSTMWithDones or a GRUWithDones, found it in {found}"
    if 1 < getattr(owner, "seq_length", 1) == getattr(owner, "minibatch_size", None):
        return (
            f"expected a minibatch_size above seq_length, found {owner.seq_length} for both; in a "
            "minibatch of one sequence, rl_games overlooks the episodes' ends"
        )
    return None


class _RnnWithDones(recurrent.RnnWithDones):
    def forward(
        self, input: Tensor, states: Any, done_masks: Tensor | None = None, bptt_len: int = 0
    ) -> Any:
        """`done_masks` is `[T, B, 1]`, and marks first steps. rl_games ignores `bptt_len` too."""
        return self.rnn(input, states, reset=done_masks)


class _LSTMWithDones(_RnnWithDones, recurrent.LSTMWithDones): ...


class _GRUWithDones(_RnnWithDones, recurrent.GRUWithDones): ...


_OURS: dict[type, type] = {
    recurrent.RnnWithDones: _RnnWithDones,
    recurrent.LSTMWithDones: _LSTMWithDones,
    recurrent.GRUWithDones: _GRUWithDones,
}
