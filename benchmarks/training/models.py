"""The workloads' networks, around a trunk that is a segment loop, the mixin's, or dense."""

import itertools
from typing import Any

import torch
from skrl.models.torch import DeterministicMixin, GaussianMixin, Model
from torch import Tensor, nn

import fastrnn
from fastrnn.skrl import RecurrentMixin

LENGTH = 16
Inputs = dict[str, Any]


class Dense(Model):
    def build(self, cell: str, hidden: int, rows: int) -> None:
        self.layer = nn.Sequential(nn.Linear(self.num_observations, hidden), nn.ELU())

    def trunk(self, inputs: Inputs) -> tuple[Tensor, Inputs]:
        return self.layer(inputs["observations"]), {}


class Mixin(RecurrentMixin, Model):
    def build(self, cell: str, hidden: int, rows: int) -> None:
        RecurrentMixin.__init__(self, rows, LENGTH)
        self.layer = getattr(fastrnn, cell)(self.num_observations, hidden, batch_first=True)

    def trunk(self, inputs: Inputs) -> tuple[Tensor, Inputs]:
        return self.recur(self.layer, inputs["observations"], inputs)


class SegmentLoop(Model):
    """Cuts the batch wherever any of its sequences ends an episode."""

    def build(self, cell: str, hidden: int, rows: int) -> None:
        self.layer = getattr(nn, cell)(self.num_observations, hidden, batch_first=True)
        self.sizes = [(1, rows, hidden)] * (2 if cell == "LSTM" else 1)

    def get_specification(self) -> Inputs:
        return {"rnn": {"sequence_length": LENGTH, "sizes": self.sizes}}

    def trunk(self, inputs: Inputs) -> tuple[Tensor, Inputs]:
        steps = LENGTH if self.training else 1
        x = inputs["observations"].view(-1, steps, self.num_observations)
        states, bounds, pieces = [s[:, ::steps].contiguous() for s in inputs["rnn"]], [0, steps], []
        if self.training:
            done = inputs["terminated"].view(-1, steps)
            bounds[1:1] = (done[:, :-1].any(dim=0).nonzero()[:, 0] + 1).tolist()
        cut = x.split([end - begin for begin, end in itertools.pairwise(bounds)], dim=1)
        for end, piece in zip(bounds[1:], cut, strict=True):
            piece, hx = self.layer(piece, states if states[1:] else states[0])
            states = list(hx) if states[1:] else [hx]
            if end < steps:
                states = [state * ~done[:, end - 1, None] for state in states]
            pieces.append(piece)
        features = torch.cat(pieces, dim=1) if pieces[1:] else pieces[0]
        return features.flatten(0, 1), {"rnn": states}


def _layers(*widths: int) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.ELU())))


def for_sac(trunk: type, rows: int, spaces: Inputs) -> dict[str, Model]:
    """Five networks of a GRU-128 and a 64-64 head."""

    class Policy(GaussianMixin, trunk):
        def __init__(self) -> None:
            Model.__init__(self, **spaces)
            GaussianMixin.__init__(self)
            self.build("GRU", 128, rows)
            self.head = _layers(128, 64, 64).append(nn.Linear(64, self.num_actions))
            self.log_std = nn.Parameter(torch.zeros(self.num_actions))

        def compute(self, inputs: Inputs, role: str = "") -> tuple[Tensor, Inputs]:
            features, outputs = self.trunk(inputs)
            return self.head(features).tanh(), {"log_std": self.log_std, **outputs}

    class Critic(DeterministicMixin, trunk):
        def __init__(self) -> None:
            Model.__init__(self, **spaces)
            DeterministicMixin.__init__(self)
            self.build("GRU", 128, rows)
            self.head = _layers(128 + self.num_actions, 64, 64).append(nn.Linear(64, 1))

        def compute(self, inputs: Inputs, role: str = "") -> tuple[Tensor, Inputs]:
            features, outputs = self.trunk(inputs)
            return self.head(torch.cat([features, inputs["taken_actions"]], dim=1)), outputs

    roles = "critic_1", "critic_2", "target_critic_1", "target_critic_2"
    return {"policy": Policy()} | {role: Critic() for role in roles}


def for_ppo(trunk: type, rows: int, spaces: Inputs) -> dict[str, Model]:
    """One network of an LSTM-64 and a 64-32 head, which runs once for both roles."""

    class Shared(GaussianMixin, DeterministicMixin, trunk):
        def __init__(self) -> None:
            Model.__init__(self, **spaces)
            GaussianMixin.__init__(self)
            DeterministicMixin.__init__(self)
            self.build("LSTM", 64, rows)
            self.head, self.kept = _layers(64, 64, 32), None
            self.mean, self.value = nn.Linear(32, self.num_actions), nn.Linear(32, 1)
            self.log_std = nn.Parameter(torch.zeros(self.num_actions))

        def act(self, inputs: Inputs, role: str = "") -> tuple[Tensor, Inputs]:
            mixin = GaussianMixin if role == "policy" else DeterministicMixin
            return mixin.act(self, inputs, role=role)

        def compute(self, inputs: Inputs, role: str = "") -> tuple[Tensor, Inputs]:
            if role == "policy" or self.kept is None:
                features, outputs = self.trunk(inputs)
                self.kept = self.head(features), outputs
            features, outputs = self.kept
            if role == "policy":
                return self.mean(features), {"log_std": self.log_std, **outputs}
            self.kept = None
            return self.value(features), outputs

    return dict.fromkeys(("policy", "value"), Shared())
