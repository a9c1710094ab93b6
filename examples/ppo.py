"""Recurrent PPO with one network as policy and value, on CartPole without its velocities."""

import sys

import gymnasium
import numpy as np
import torch
from skrl.memories.torch import RandomMemory
from skrl.models.torch import CategoricalMixin, DeterministicMixin, Model
from skrl.resources.preprocessors.torch import RunningStandardScaler
from skrl.trainers.torch import SequentialTrainer
from torch import nn

import fastrnn
from fastrnn.skrl import PPO_RNN, RecurrentMixin, wrap_env


def positions_only(env: gymnasium.Env) -> gymnasium.Env:
    space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(env, lambda state: state[::2], space)


env = wrap_env(gymnasium.make_vec("CartPole-v1", 16, "sync", wrappers=[positions_only]))
spaces = {"observation_space": env.observation_space, "action_space": env.action_space}


class Shared(RecurrentMixin, CategoricalMixin, DeterministicMixin, Model):
    def __init__(self) -> None:
        Model.__init__(self, **spaces, device=env.device)
        CategoricalMixin.__init__(self)
        DeterministicMixin.__init__(self)
        RecurrentMixin.__init__(self, num_envs=env.num_envs, sequence_length=16)
        self.lstm = fastrnn.LSTM(self.num_observations, 64, batch_first=True)
        self.heads = nn.ModuleDict({"policy": nn.Linear(64, 2), "value": nn.Linear(64, 1)})

    def act(self, inputs: dict, role: str = "") -> tuple[torch.Tensor, dict]:
        mixin = CategoricalMixin if role == "policy" else DeterministicMixin
        return mixin.act(self, inputs, role=role)

    def compute(self, inputs: dict, role: str = "") -> tuple[torch.Tensor, dict]:
        if role == "policy":  # the agent asks for the value next, with the same inputs
            self.trunk = self.recur(self.lstm, inputs["observations"], inputs)
        features, outputs = self.trunk
        return self.heads[role](features), dict(outputs)


cfg = {
    "rollouts": 64,
    "mini_batches": 4,
    "discount_factor": 0.98,
    "gae_lambda": 0.8,
    "learning_rate": 3e-3,
    "time_limit_bootstrap": True,
    "observation_preprocessor": RunningStandardScaler,
    "observation_preprocessor_kwargs": {"size": env.observation_space, "device": env.device},
    "value_preprocessor": RunningStandardScaler,
    "value_preprocessor_kwargs": {"size": 1, "device": env.device},
}
memory = RandomMemory(memory_size=cfg["rollouts"], num_envs=env.num_envs, device=env.device)
models = dict.fromkeys(("policy", "value"), Shared())
agent = PPO_RNN(models=models, memory=memory, cfg=cfg, **spaces, device=env.device)
timesteps = int(sys.argv[1]) if sys.argv[1:] else 8000
SequentialTrainer(env=env, agents=agent, cfg={"timesteps": timesteps, "headless": True}).train()
