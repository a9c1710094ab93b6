"""A small environment, models and a training loop for the tests of agents and the mixin."""

import gymnasium
import torch
from skrl.envs.wrappers.torch import Wrapper
from skrl.memories.torch import RandomMemory
from skrl.models.torch import CategoricalMixin, DeterministicMixin, GaussianMixin, Model
from skrl.resources.preprocessors.torch import RunningStandardScaler
from skrl.trainers.torch import SequentialTrainer
from torch import nn

import fastrnn
from fastrnn.skrl import PPO_RNN, RecurrentMixin

DEVICE = torch.device("cpu")
QUIET = {"experiment": {"write_interval": 0, "checkpoint_interval": 0}}
SCALERS = {
    "observation_preprocessor": RunningStandardScaler,
    "observation_preprocessor_kwargs": {"size": 3, "device": DEVICE},
    "value_preprocessor": RunningStandardScaler,
    "value_preprocessor_kwargs": {"size": 1, "device": DEVICE},
}


class Noise(Wrapper):
    """Random observations, rewards and endings, kept in `log`. It reuses its own buffers."""

    observation_space = gymnasium.spaces.Box(-100, 100, (3,))
    action_space = gymnasium.spaces.Box(-100, 100, (2,))
    state_space = None
    num_envs = 4
    device = DEVICE

    def __init__(self, termination=0.15, truncation=0.15, reuse=False, **attributes):
        super().__init__(None)
        vars(self).update(attributes)
        self.rates, self.reuse = torch.tensor([termination, truncation]), reuse
        self.generator, self.log = torch.Generator().manual_seed(1), []
        self.shown = torch.zeros(self.num_envs, 3)

    def reset(self):
        fresh = 5 + 3 * torch.randn(self.shown.shape, generator=self.generator)
        self.shown = self.shown.copy_(fresh) if self.reuse else fresh
        return self.shown, {}

    def step(self, actions):
        rewards = torch.randn(self.num_envs, 1, generator=self.generator)
        terminated, truncated = (
            torch.rand(self.num_envs, 2, generator=self.generator) < self.rates
        ).split(1, dim=1)
        step = {"observations": self.shown, "actions": actions, "rewards": rewards}
        step |= {"terminated": terminated, "truncated": truncated}
        self.log.append({name: value.detach().clone() for name, value in step.items()})
        return self.reset()[0], rewards, terminated, truncated, {}

    def logged(self, name):
        return torch.stack([step[name] for step in self.log])

    def state(self):
        return None if self.state_space is None else self.shown[:, :2].square()

    def render(self):
        pass

    def close(self):
        pass


def spaces(env):
    names = ("observation_space", "state_space", "action_space", "device")
    return {name: getattr(env, name) for name in names}


class Network(RecurrentMixin, Model):
    """A recurrent layer, unless `cell` is None, and a head. `calls` keeps what it was given."""

    def __init__(
        self, env, width, cell="lstm", length=4, source="observations", extra=0, **options
    ):
        Model.__init__(self, **spaces(env))
        RecurrentMixin.__init__(self, num_envs=env.num_envs, sequence_length=length)
        features = self.num_states if source == "states" else self.num_observations
        self.rnn = cell and getattr(fastrnn, cell.upper())(features, 8, **options)
        self.head = nn.Linear((8 if cell else features) + extra, width)
        self.source, self.extra, self.calls = source, extra, []

    def compute(self, inputs, role=""):
        self.calls.append(inputs)
        features, outputs = inputs[self.source], {}
        if self.rnn:
            features, outputs = self.recur(self.rnn, features, inputs)
        if self.extra:
            features = torch.cat([features, inputs["taken_actions"]], dim=1)
        return self.head(features), outputs


class Gaussian(GaussianMixin, Network):
    def __init__(self, env, **options):
        Network.__init__(self, env, 2, **options)
        GaussianMixin.__init__(self)
        self.log_std = nn.Parameter(torch.zeros(2))

    def compute(self, inputs, role=""):
        mean, outputs = super().compute(inputs, role)
        return mean, {"log_std": self.log_std, **outputs}


class Categorical(CategoricalMixin, Network):
    def __init__(self, env, **options):
        Network.__init__(self, env, env.action_space.n, **options)
        CategoricalMixin.__init__(self)


class Deterministic(DeterministicMixin, Network):
    def __init__(self, env, width=1, **options):
        Network.__init__(self, env, width, **options)
        DeterministicMixin.__init__(self)


class Shared(Gaussian, DeterministicMixin):
    def __init__(self, env, **options):
        Gaussian.__init__(self, env, **options)
        DeterministicMixin.__init__(self)

    def act(self, inputs, role=""):
        return (GaussianMixin if role == "policy" else DeterministicMixin).act(
            self, inputs, role=role
        )

    def compute(self, inputs, role=""):
        result, outputs = super().compute(inputs, role)
        return result if role == "policy" else result.sum(1, keepdim=True), outputs


class SegmentLoop(GaussianMixin, Model):
    """A policy on torch's GRU that does its own bookkeeping, and reads `terminated` alone."""

    def __init__(self, env, length=4):
        Model.__init__(self, **spaces(env))
        GaussianMixin.__init__(self)
        self.gru, self.head = nn.GRU(3, 8, batch_first=True), nn.Linear(8, 2)
        self.log_std = nn.Parameter(torch.zeros(2))
        self.rnn = {"sequence_length": length, "sizes": [(1, env.num_envs, 8)]}

    def get_specification(self):
        return {"rnn": self.rnn}

    def compute(self, inputs, role=""):
        length = self.rnn["sequence_length"] if self.training else 1
        x = inputs["observations"].view(-1, length, 3)
        h, steps = inputs["rnn"][0].view(1, -1, length, 8)[:, :, 0].contiguous(), []
        for step in range(length):
            out, h = self.gru(x[:, step, None], h)
            steps.append(out)
            if self.training:
                h = h * ~inputs["terminated"].view(1, -1, length)[:, :, step, None]
        return self.head(torch.cat(steps, 1).flatten(0, 1)), {"log_std": self.log_std, "rnn": [h]}


def make_agent(env, models=None, kind=PPO_RNN, memory_size=None, **cfg):
    models = models or {"policy": Gaussian(env), "value": Deterministic(env)}
    if "batch_size" not in cfg:
        cfg = {"rollouts": 8, "mini_batches": 2} | cfg
    size = memory_size or cfg["rollouts"]
    memory = RandomMemory(memory_size=size, num_envs=env.num_envs, device=DEVICE)
    return kind(models=models, memory=memory, cfg=QUIET | cfg, **spaces(env))


def trainer(env, agent, timesteps, kind=SequentialTrainer):
    cfg = {"headless": True, "disable_progressbar": True, "close_environment_at_exit": False}
    return kind(env=env, agents=agent, cfg={"timesteps": timesteps, **cfg})
