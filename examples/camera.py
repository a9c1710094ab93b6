"""A camera and a robot's state before a GRU. The task is to act on a light that has gone out."""

import sys

import gymnasium
import numpy as np
import torch
from skrl.memories.torch import RandomMemory
from skrl.models.torch import CategoricalMixin, DeterministicMixin, Model
from skrl.trainers.torch import SequentialTrainer
from skrl.utils.spaces.torch import unflatten_tensorized_space
from torch import nn

import fastrnn
from fastrnn.skrl import PPO_RNN, RecurrentMixin, wrap_env


class Lights(gymnasium.Env):
    """A red, green or blue light shows at the first step. Naming it at the fifth earns 1."""

    observation_space = gymnasium.spaces.Dict(
        camera=gymnasium.spaces.Box(0, 1, (12, 12, 3)), clock=gymnasium.spaces.Box(0, 1, (1,))
    )
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.colour, self.steps = self.np_random.integers(3), 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self.steps += 1
        over = self.steps == 5
        return self.observe(), float(over and action == self.colour), over, False, {}

    def observe(self) -> dict:
        image = np.zeros((12, 12, 3), np.float32)
        image[3:9, 3:9, self.colour] = self.steps == 0
        return {"camera": image, "clock": np.float32([self.steps / 5])}


env = wrap_env(gymnasium.vector.SyncVectorEnv([Lights] * 16))
spaces = {"observation_space": env.observation_space, "action_space": env.action_space}


class Network(RecurrentMixin, Model):
    def __init__(self, outputs: int) -> None:
        Model.__init__(self, **spaces, device=env.device)
        RecurrentMixin.__init__(self, num_envs=env.num_envs, sequence_length=10)
        self.eyes = nn.Sequential(nn.Conv2d(3, 8, 4, 2), nn.ELU(), nn.Flatten(), nn.LazyLinear(31))
        self.gru = fastrnn.GRU(32, 32)
        self.head = nn.Linear(32, outputs)

    def compute(self, inputs: dict, role: str = "") -> tuple[torch.Tensor, dict]:
        # Rows are flat here, in a rollout and in training: only `recur` knows of sequences.
        seen = unflatten_tensorized_space(self.observation_space, inputs["observations"])
        encoded = torch.cat([self.eyes(seen["camera"].permute(0, 3, 1, 2)), seen["clock"]], dim=1)
        features, outputs = self.recur(self.gru, encoded, inputs)
        return self.head(features), outputs


class Policy(CategoricalMixin, Network):
    def __init__(self) -> None:
        Network.__init__(self, outputs=3)
        CategoricalMixin.__init__(self)


class Value(DeterministicMixin, Network):
    def __init__(self) -> None:
        Network.__init__(self, outputs=1)
        DeterministicMixin.__init__(self)


models = {"policy": Policy(), "value": Value()}
for role, model in models.items():
    model.init_state_dict(role=role)  # gives the lazy layers their sizes
memory = RandomMemory(memory_size=20, num_envs=env.num_envs, device=env.device)
agent = PPO_RNN(models=models, memory=memory, cfg={"rollouts": 20}, **spaces, device=env.device)
timesteps = int(sys.argv[1]) if sys.argv[1:] else 1000
SequentialTrainer(env=env, agents=agent, cfg={"timesteps": timesteps, "headless": True}).train()
