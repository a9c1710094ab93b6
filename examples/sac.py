"""Recurrent SAC, on Pendulum without its velocity."""

import sys

import gymnasium
import torch
from skrl.memories.torch import RandomMemory
from skrl.models.torch import DeterministicMixin, Model
from skrl.trainers.torch import SequentialTrainer
from torch import nn

import fastrnn
from fastrnn.skrl import SAC_RNN, RecurrentMixin, SquashedGaussianMixin, wrap_env


def angle_only(env: gymnasium.Env) -> gymnasium.Env:
    space = gymnasium.spaces.Box(-1, 1, (2,))
    return gymnasium.wrappers.TransformObservation(env, lambda state: state[:2], space)


env = wrap_env(gymnasium.make_vec("Pendulum-v1", 8, "sync", wrappers=[angle_only]))
spaces = {"observation_space": env.observation_space, "action_space": env.action_space}


def head(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, 64), nn.ELU(), nn.Linear(64, 64), nn.ELU(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


class Policy(RecurrentMixin, SquashedGaussianMixin, Model):
    def __init__(self) -> None:
        Model.__init__(self, **spaces, device=env.device)
        SquashedGaussianMixin.__init__(self)
        RecurrentMixin.__init__(self, num_envs=env.num_envs, sequence_length=16)
        self.gru = fastrnn.GRU(self.num_observations, 64)
        self.head = head(64, 2 * self.num_actions)

    def compute(self, inputs: dict, role: str = "") -> tuple[torch.Tensor, dict]:
        features, outputs = self.recur(self.gru, inputs["observations"], inputs)
        mean, log_std = self.head(features).chunk(2, dim=1)
        return mean, {"log_std": log_std, **outputs}


class Critic(RecurrentMixin, DeterministicMixin, Model):
    def __init__(self) -> None:
        Model.__init__(self, **spaces, device=env.device)
        DeterministicMixin.__init__(self)
        RecurrentMixin.__init__(self, num_envs=env.num_envs, sequence_length=16)
        self.gru = fastrnn.GRU(self.num_observations, 64)
        self.head = head(64 + self.num_actions, 1)

    def compute(self, inputs: dict, role: str = "") -> tuple[torch.Tensor, dict]:
        features, outputs = self.recur(self.gru, inputs["observations"], inputs)
        # The action joins after the recurrent layer, never before it.
        return self.head(torch.cat([features, inputs["taken_actions"]], dim=1)), outputs


cfg = {
    "batch_size": 32,  # sequences
    "discount_factor": 0.95,
    "polyak": 0.01,
    "learning_rate": 3e-3,
    "rewards_shaper": lambda rewards, timestep, timesteps: 0.1 * rewards,
}
critics = "critic_1", "critic_2", "target_critic_1", "target_critic_2"
models = {"policy": Policy()} | {role: Critic() for role in critics}
memory = RandomMemory(memory_size=5000, num_envs=env.num_envs, device=env.device)
agent = SAC_RNN(models=models, memory=memory, cfg=cfg, **spaces, device=env.device)
timesteps = int(sys.argv[1]) if sys.argv[1:] else 5000
SequentialTrainer(env=env, agents=agent, cfg={"timesteps": timesteps, "headless": True}).train()
