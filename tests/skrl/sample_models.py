"""Models made with the mixin, and by hand."""

import itertools

import torch
from skrl.models.torch import CategoricalMixin, DeterministicMixin, GaussianMixin, Model
from torch import nn

import fastrnn
from fastrnn.skrl import RecurrentMixin
from tests.oracle import by_episode
from tests.skrl.versions import OBSERVATIONS, acted, gaussian, spaces


class Headed(Model):
    """`features`, then a head. `calls` keeps each call's inputs and features."""

    def __init__(self, env, width, features, actions):
        Model.__init__(self, **spaces(env))
        self.head = nn.Linear(features + actions * self.num_actions, width)
        self.actions, self.calls = actions, []

    def compute(self, inputs, role=""):
        features, outputs = self.features(inputs, role)
        kept = inputs | {OBSERVATIONS: inputs[OBSERVATIONS].clone()}
        self.calls.append((kept, features.detach().clone()))
        if self.actions:
            features = torch.cat([features, inputs["taken_actions"]], dim=1)
        return self.head(features), outputs

    def living_through(self, env):
        """The features at every logged step, from torch's layer called once for each episode."""
        observations = env.logged("observations")
        if self.rnn is None:
            return observations
        done = env.logged("terminated") | env.logged("truncated")
        return by_episode(self.torch_layer(), observations.double(), done=done)[0].detach().float()

    def at_the_ends(self, env):
        """For each logged step that ends an episode, the features of the final observation.

        Where the environment loses that, they are the step's own.
        """
        features = self.living_through(env).clone()
        if env.log[0]["finals"] is None:
            return features
        observations, finals = env.logged("observations"), env.logged("finals")
        done, starts = env.logged("terminated") | env.logged("truncated"), [0] * env.num_envs
        layer = self.rnn and self.torch_layer()
        for step, row, _ in done.nonzero().tolist():
            episode = torch.cat(
                [observations[starts[row] : step + 1, row], finals[step, row, None]]
            )
            features[step, row] = (layer(episode.double())[0] if layer else episode)[-1].detach()
            starts[row] = step + 1
        return features

    def torch_layer(self):
        sizes = self.rnn.input_size, self.rnn.hidden_size, self.rnn.num_layers
        layer = getattr(nn, self.rnn.mode)(*sizes, dtype=torch.float64)
        layer.load_state_dict(self.rnn.state_dict())
        return layer


class Mixed(RecurrentMixin, Headed):
    """Has no memory if `cell` is None."""

    def __init__(
        self,
        env,
        width,
        cell="lstm",
        hidden=8,
        length=4,
        privileged=False,
        actions=False,
        **options,
    ):
        inputs = 2 if privileged else env.observation_space.shape[0]
        Headed.__init__(self, env, width, hidden if cell else inputs, actions)
        RecurrentMixin.__init__(self, num_envs=env.num_envs, sequence_length=length)
        self.rnn = cell and getattr(fastrnn, cell.upper())(inputs, hidden, **options)
        self.source = "states" if privileged else OBSERVATIONS

    def features(self, inputs, role):
        x = inputs[self.source]
        return self.recur(self.rnn, x, inputs) if self.rnn else (x, {})


class ByHand(Headed):
    """A segment loop, with the habits of those written after skrl's examples.

    It reads `terminated` alone, takes exactly its own number of steps (a critic does so in any
    mode), starts a target from the second slot, and resets in place.
    """

    def __init__(self, env, width, hidden=8, length=4, actions=False, critic=None):
        Headed.__init__(self, env, width, hidden, actions)
        self.rnn = nn.GRU(self.num_observations, hidden, batch_first=True)
        self.length, self.sizes = length, [(1, env.num_envs, hidden)]
        self.critic = actions if critic is None else critic

    def get_specification(self):
        return {"rnn": {"sequence_length": self.length, "sizes": self.sizes}}

    def features(self, inputs, role):
        steps = self.length if self.training or self.critic else 1
        x = inputs[OBSERVATIONS].view(-1, steps, self.num_observations)
        slot = role.startswith("target")
        h = inputs["rnn"][0].view(1, -1, steps, self.rnn.hidden_size)[:, :, int(slot)].contiguous()
        done = inputs.get("terminated", torch.zeros(x.shape[:2], dtype=torch.bool)).view(-1, steps)
        cuts, pieces = [0, *(done[:, :-1].any(0).nonzero()[:, 0] + 1).tolist(), steps], []
        for begin, end in itertools.pairwise(cuts):
            piece, h = self.rnn(x[:, begin:end], h)
            h[:, done[:, end - 1]] = 0
            pieces.append(piece)
        return torch.cat(pieces, 1).flatten(0, 1), {"rnn": [h]}


def policy(env, base=Mixed, mixin=GaussianMixin, clip_actions=False, **options):
    class Policy(mixin, base):
        def compute(self, inputs, role=""):
            mean, outputs = super().compute(inputs, role)
            return gaussian(mean, self.log_std, outputs)

    model = Policy.__new__(Policy)
    base.__init__(model, env, env.action_space.shape[0], **options)
    mixin.__init__(model, clip_actions=clip_actions)
    model.log_std = nn.Parameter(torch.zeros(model.num_actions))
    return model


def value(env, base=Mixed, width=1, clip_actions=False, **options):
    class Value(DeterministicMixin, base):
        pass

    model = Value.__new__(Value)
    base.__init__(model, env, width, **options)
    DeterministicMixin.__init__(model, clip_actions=clip_actions)
    return model


class Categorical(CategoricalMixin, Mixed):
    def __init__(self, env, **options):
        Mixed.__init__(self, env, env.action_space.n, **options)
        CategoricalMixin.__init__(self)


class Certain(Mixed):
    """A policy that draws nothing, so that SAC's targets can be worked out."""

    def act(self, inputs, role=""):
        actions, outputs = self.compute(inputs, role)
        return acted(actions, self.log_prob(actions), outputs)

    def log_prob(self, actions):
        return actions.sum(-1, keepdim=True).sin()


def shared(env, base=Mixed, **options):
    """One model in both of PPO's roles. The value reuses its trunk, and returns no state."""

    class Shared(GaussianMixin, DeterministicMixin, base):
        def act(self, inputs, role=""):
            mixin = GaussianMixin if role == "policy" else DeterministicMixin
            return mixin.act(self, inputs, role=role)

        def compute(self, inputs, role=""):
            if role == "value":
                return self.trunk[:, -1:], {}
            self.trunk, outputs = super().compute(inputs, role)
            return gaussian(self.trunk[:, :-1], self.log_std, outputs)

    model = Shared.__new__(Shared)
    base.__init__(model, env, env.action_space.shape[0] + 1, **options)
    GaussianMixin.__init__(model)
    DeterministicMixin.__init__(model)
    model.log_std = nn.Parameter(torch.zeros(model.num_actions))
    return dict.fromkeys(("policy", "value"), model)


def critics(env, roles=("critic_1", "critic_2"), **options):
    roles = *roles, *(f"target_{role}" for role in roles)
    return {role: value(env, **{"actions": True} | options) for role in roles}


def actors(env, **options):
    """A deterministic policy and its target."""
    width = env.action_space.shape[0]
    return {role: value(env, width=width, **options) for role in ("policy", "target_policy")}
