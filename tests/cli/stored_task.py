"""The task of the runs in tests/data/f221da6. Their stored results hold only for this one."""

import gymnasium
import numpy as np
from gymnasium import spaces

ACTIONS = {
    "ppo": spaces.Box(np.float32([-0.05, -30]), np.float32([0.05, 9])),
    "sac": spaces.Box(-np.inf, np.inf, (2,)),
    "td3": spaces.Box(np.float32([-0.05, -100]), np.float32([0.05, 100])),
    "ddpg": spaces.Box(-3, 9, (2,), np.int64),
}


class Stored(gymnasium.Env):
    """Episodes of five steps. The observation's keys are not in sorted order."""

    observation_space = spaces.Dict(velocity=spaces.Box(-9, 9, (2,)), angle=spaces.Discrete(2))

    def __init__(self, agent):
        self.action_space = ACTIONS[agent]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return self.observe(), {}

    def step(self, action):
        self.left -= 1
        return self.observe(), float(np.sum(action)) + self.left, self.left == 0, False, {}

    def observe(self):
        return {"velocity": self.np_random.random(2, np.float32), "angle": self.left % 2}


for agent in ACTIONS:
    gymnasium.register(f"Stored-{agent}-v0", Stored, kwargs={"agent": agent})
