"""Each agent with small networks, on any device and either version of skrl."""

import torch
from skrl.memories.torch import RandomMemory
from skrl.models.torch import DeterministicMixin, GaussianMixin, Model
from torch import nn

import fastrnn
from fastrnn.skrl import RecurrentMixin, SquashedGaussianMixin
from tests.skrl.setups import noises, scaler
from tests.skrl.versions import OBSERVATIONS, configuration, gaussian, spaces

OFF_POLICY = {
    "batch_size": 3,
    "learning_starts": 24,
    "random_timesteps": 6,
    "grad_norm_clip": 0.5,
    "learning_rate": 3e-3,
    "rewards_shaper": lambda rewards, *_: 0.1 * rewards,
}
PPO = {
    "rollouts": 16,
    "learning_epochs": 3,
    "mini_batches": 2,
    "time_limit_bootstrap": True,
    "entropy_loss_scale": 0.01,
    "learning_rate": 5e-3,
    "learning_rate_scheduler": torch.optim.lr_scheduler.PolynomialLR,
    "learning_rate_scheduler_kwargs": {"total_iters": 30},
}
CRITICS = {"ppo": [], "sac": ["critic_1", "critic_2"], "ddpg": ["critic"]}
CRITICS["td3"] = CRITICS["sac"]


def network(env, mixin, width, actions=0):
    class Network(RecurrentMixin, mixin, Model):
        def compute(self, inputs, role=""):
            x, outputs = self.recur(self.rnn, self.encoder(inputs[OBSERVATIONS]), inputs)
            y = self.head(torch.cat([x, inputs["taken_actions"]], 1) if actions else x)
            return (y, outputs) if mixin is DeterministicMixin else gaussian(y, self.scale, outputs)

    model = Network.__new__(Network)
    Model.__init__(model, **spaces(env))
    mixin.__init__(model)
    RecurrentMixin.__init__(model, env.num_envs, 16)
    model.encoder = nn.Sequential(nn.Linear(model.num_observations, 8), nn.ELU())
    model.rnn = fastrnn.LSTM(8, 8, batch_first=True)
    model.head = nn.Sequential(nn.Linear(8 + actions, 8), nn.ELU(), nn.Linear(8, width))
    if mixin is not DeterministicMixin:
        model.scale = nn.Parameter(torch.zeros(width))
    return model


def build(name, env, kind, **cfg):
    (width,), device = env.action_space.shape, env.device
    mixin = {"ppo": GaussianMixin, "sac": SquashedGaussianMixin}.get(name, DeterministicMixin)
    models = {"policy": network(env, mixin, width)}
    cfg = (PPO if name == "ppo" else OFF_POLICY) | noises(name, device) | cfg
    cfg |= scaler("observation", env.observation_space, device)
    if name == "ppo":
        models["value"] = network(env, DeterministicMixin, 1)
        cfg |= scaler("value", 1, device)
    elif name != "sac":
        models["target_policy"] = network(env, mixin, width)
    for role in CRITICS[name]:
        for each in (role, f"target_{role}"):
            models[each] = network(env, DeterministicMixin, 1, width)
    memory = RandomMemory(memory_size=cfg.get("rollouts", 64), num_envs=env.num_envs, device=device)
    return kind(models=models, memory=memory, cfg=configuration(cfg), **spaces(env))
