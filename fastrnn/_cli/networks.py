"""The models of `fastrnn train`: an encoder, a recurrent layer and a head, one for each role."""

from typing import Any

import torch
from skrl.models.torch import CategoricalMixin, DeterministicMixin, GaussianMixin, Model
from torch import nn

import fastrnn
from fastrnn import _backends
from fastrnn.skrl import RecurrentMixin, SquashedGaussianMixin
from fastrnn.skrl._compat import api

_SEQUENCE_LENGTH, _ENCODED, _HEAD = 16, 32, 64


class _Network(RecurrentMixin, Model):
    """With no cell, a dense layer takes the place of the recurrent one."""

    def __init__(self, env: Any, cell: str | None, hidden: int) -> None:
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        Model.__init__(self, **spaces, device=env.device)
        RecurrentMixin.__init__(self, env.num_envs, _SEQUENCE_LENGTH)
        self.encoder = nn.Sequential(nn.Linear(self.num_observations, _ENCODED), nn.ELU())
        self.rnn: Any = None
        if cell:
            self.rnn = getattr(fastrnn, cell.upper())(_ENCODED, hidden, batch_first=True)
        else:
            self.encoder.extend([nn.Linear(_ENCODED, hidden), nn.Tanh()])

    def features(self, inputs: dict[str, Any]) -> tuple[torch.Tensor, dict[str, Any]]:
        encoded = self.encoder(inputs[api.OBSERVATIONS])
        return (encoded, {}) if self.rnn is None else self.recur(self.rnn, encoded, inputs)

    def compute(self, inputs: dict[str, Any], role: str = "") -> Any:
        features, outputs = self.features(inputs)
        return self.head(features), outputs

    def backend(self) -> str:
        """The one that serves the layer in training."""
        x = torch.zeros(self.num_envs, _SEQUENCE_LENGTH, _ENCODED, device=self.device)
        rnn = self.rnn
        call = rnn._call(rnn.all_weights[0], x, None, None, rnn._zeros(x, self.num_envs))
        return _backends.serving(rnn.backend, call)


def _head(inputs: int, outputs: int, depth: int = 1) -> nn.Sequential:
    widths = [inputs, *[_HEAD] * (depth - 1)]
    hidden = [layer for width in widths for layer in (nn.Linear(width, _HEAD), nn.ELU())]
    return nn.Sequential(*hidden, nn.Linear(_HEAD, outputs))


class Gaussian(GaussianMixin, _Network):
    def __init__(self, env: Any, cell: str | None, hidden: int) -> None:
        _Network.__init__(self, env, cell, hidden)
        GaussianMixin.__init__(self)
        self.head = _head(hidden, self.num_actions)
        self.log_std = nn.Parameter(torch.zeros(self.num_actions))

    def compute(self, inputs: dict[str, Any], role: str = "") -> Any:
        mean, outputs = super().compute(inputs, role)
        return api.pack_gaussian(mean, self.log_std, outputs)


class Squashed(SquashedGaussianMixin, _Network):
    def __init__(self, env: Any, cell: str | None, hidden: int) -> None:
        _Network.__init__(self, env, cell, hidden)
        SquashedGaussianMixin.__init__(self, min_log_std=-5)
        self.head = _head(hidden, 2 * self.num_actions, depth=2)

    def compute(self, inputs: dict[str, Any], role: str = "") -> Any:
        both, outputs = super().compute(inputs, role)
        mean, log_std = both.chunk(2, dim=1)
        return api.pack_gaussian(mean, log_std, outputs)


class Categorical(CategoricalMixin, _Network):
    def __init__(self, env: Any, cell: str | None, hidden: int) -> None:
        _Network.__init__(self, env, cell, hidden)
        CategoricalMixin.__init__(self)
        self.head = _head(hidden, self.num_actions)


class Value(DeterministicMixin, _Network):
    def __init__(self, env: Any, cell: str | None, hidden: int) -> None:
        _Network.__init__(self, env, cell, hidden)
        DeterministicMixin.__init__(self)
        self.head = _head(hidden, 1)


class Critic(DeterministicMixin, _Network):
    def __init__(self, env: Any, cell: str | None, hidden: int) -> None:
        _Network.__init__(self, env, cell, hidden)
        DeterministicMixin.__init__(self)
        self.head = _head(hidden + self.num_actions, 1, depth=2)

    def compute(self, inputs: dict[str, Any], role: str = "") -> Any:
        features, outputs = self.features(inputs)
        return self.head(torch.cat([features, inputs["taken_actions"]], dim=1)), outputs
