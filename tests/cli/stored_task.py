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


class StoredCamera(Stored):
    """The release flattened the image and the text, and took the mask for any other numbers."""

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (4, 4, 3), np.uint8),
        action_mask=spaces.MultiBinary(3),
        word=spaces.Text(2, charset="ab"),
    )

    def __init__(self):
        self.action_space = spaces.Discrete(3)

    def observe(self):
        camera = self.np_random.integers(256, size=(4, 4, 3), dtype=np.uint8)
        return {"camera": camera, "action_mask": np.int8([1, 0, 0]), "word": "ab"}


gymnasium.register("Stored-camera-v0", StoredCamera)
