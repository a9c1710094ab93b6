"""sb3-contrib's `RecurrentPPO`, on fastrnn's LSTM. Needs the extra `fastrnn[sb3]`."""

from torch import Tensor, nn

from fastrnn._rl.adapters import decline, serve_layer

try:
    import sb3_contrib
    from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
except ImportError as error:
    raise ImportError(
        "fastrnn.sb3 needs sb3-contrib: install fastrnn with its [sb3] extra"
    ) from error

__all__ = ["RecurrentPPO"]

_State = tuple[Tensor, Tensor]


class RecurrentPPO(sb3_contrib.RecurrentPPO):
    """sb3-contrib's RecurrentPPO, which calls each LSTM once for a whole minibatch.

    It takes the arguments of sb3-contrib's class, and its saved files open there too. States are
    `(h, c)`, each `[layers, envs, H]`.

    Example:
        >>> from fastrnn.sb3 import RecurrentPPO
        >>> model = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", n_steps=8, batch_size=8).learn(8)
        >>> action, state = model.predict(model.env.reset())
    """

    def _setup_model(self) -> None:
        """Converts the policy's LSTMs, after construction and after `load`.

        The policy keeps its class, because `save` pickles that class into the file.
        """
        super()._setup_model()
        policy = self.policy
        if policy._process_sequence is not RecurrentActorCriticPolicy._process_sequence:
            found = f"found that {type(policy).__name__} overrides it"
            reason = f"expected its _process_sequence, {found}"
            return decline(policy, "the policy", "sb3-contrib", reason)
        for name in ("lstm_actor", "lstm_critic"):
            if (layer := getattr(policy, name)) is not None:
                serve_layer(layer, f"the policy's {name}", "sb3-contrib")
        policy._process_sequence = _process_sequence


def _process_sequence(
    features: Tensor, lstm_states: _State, episode_starts: Tensor, lstm: nn.LSTM
) -> tuple[Tensor, _State]:
    """Runs `lstm` on `features` of `[B * T, I]`, with `episode_starts` of `[B * T]`.

    The rows hold one sequence after another.
    """
    if not serve_layer(lstm, "the policy's LSTM", "sb3-contrib"):  # it may have been replaced
        stock = RecurrentActorCriticPolicy._process_sequence
        return stock(features, lstm_states, episode_starts, lstm)  # type: ignore[no-any-return]
    rows = lstm_states[0].shape[1]
    x = features.reshape(rows, -1, lstm.input_size).transpose(0, 1)
    out, state = lstm(x, lstm_states, reset=episode_starts.reshape(rows, -1).transpose(0, 1))
    return out.transpose(0, 1).flatten(0, 1), state
