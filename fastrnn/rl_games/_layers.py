"""Makes rl_games' recurrent wrappers call our layer once for a whole sequence."""

from typing import Any

from rl_games.common.layers import recurrent
from torch import Tensor, nn

from fastrnn._rl.adapters import decline, serve_layer, serve_wrappers


def serve(owner: Any, title: str) -> bool:
    """Converts the layers of an agent, a player or a central value. Tells whether any were."""
    model = getattr(owner, "model", None)
    if not isinstance(model, nn.Module):
        return False
    is_recurrent = any(isinstance(part, nn.RNNBase) for part in model.modules())
    length = getattr(owner, "seq_length", 1)
    if is_recurrent and 1 < length == getattr(owner, "minibatch_size", None):
        reason = (
            f"expected a minibatch_size above seq_length, found {length} for both; in a "
            "minibatch of one sequence, rl_games overlooks the episodes' ends"
        )
        decline(model, title, "rl_games", reason)
        return False
    return bool(serve_wrappers(model, RnnWithDones, title, "rl_games"))


class RnnWithDones(recurrent.RnnWithDones):
    def forward(
        self, input: Tensor, states: Any, done_masks: Tensor | None = None, *rest: Any, **named: Any
    ) -> Any:
        """Runs the layer. `done_masks` is `[T, B, 1]`, and marks each episode's first step.

        Further arguments are ignored, as they are by rl_games.
        """
        # The layer may have been replaced since it was served.
        if done_masks is None or not serve_layer(self.rnn, "a network's layer", "rl_games"):
            return super().forward(input, states, done_masks, *rest, **named)
        return self.rnn(input, states, reset=done_masks)
