"""Tasks that show images, masks, text and a critic's part. Every episode draws the same numbers."""

import copy

import gymnasium
import numpy as np
from gymnasium import spaces

CAMERA = spaces.Box(0, 255, (7, 6, 3), np.uint8)
JOINTS = spaces.Box(-1, 1, (2,))
ROBOT = spaces.Dict(
    policy=spaces.Dict(camera=CAMERA, gear=spaces.Discrete(3, start=1), joints=JOINTS),
    critic=spaces.Dict(depth=spaces.Box(0, 4000, (16, 16), np.uint16), wind=JOINTS),
    mission=spaces.Text(9),
)
# The observations, the actions, and where the mask is.
KINDS = {
    "Robot": (ROBOT, JOINTS, None),
    "MaskedRobot": (ROBOT, spaces.MultiDiscrete([3, 4]), "observation"),
    "Taxi": (spaces.Discrete(5), spaces.Discrete(4), "info"),
    "Camera": (CAMERA, spaces.Discrete(4), None),
    "MaskedCamera": (CAMERA, spaces.MultiDiscrete([3, 4]), "info"),
    "Lab": (
        spaces.Dict(
            {"camera": spaces.Box(0, 255, (20, 20, 3), np.uint8), "joint-velocities": JOINTS}
        ),
        JOINTS,
        None,
    ),
}


class Showing(gymnasium.Env):
    """Episodes are cut after three steps. A mask never allows the last choice of an action."""

    def __init__(self, kind):
        self._shown, self.action_space, self._mask_source = copy.deepcopy(KINDS[kind])
        self.observation_space = self._shown
        if self._mask_source == "observation":
            mask = spaces.MultiBinary(spaces.flatdim(self.action_space))
            self.observation_space = spaces.Dict({**self._shown, "action_mask": mask})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._shown.seed(0)
        self._steps = 0
        return self._observe()

    def step(self, action):
        assert self.action_space.contains(action)
        if self._mask_source:
            assert all(mask[i] for mask, i in zip(self._masks, np.ravel(action), strict=True))
        self._steps += 1
        observation, info = self._observe()
        return observation, float(np.sum(action)) * self._steps, False, self._steps == 3, info

    def _observe(self):
        observation = self._shown.sample()
        if not self._mask_source:
            return observation, {}
        single = isinstance(self.action_space, spaces.Discrete)
        counts = [self.action_space.n] if single else self.action_space.nvec
        self._masks = tuple(np.ones(n, np.int8) for n in counts)
        for mask in self._masks:
            mask[[self._steps % (len(mask) - 1), -1]] = 0
        if self._mask_source == "info":
            return observation, {"action_mask": self._masks[0] if single else self._masks}
        return observation | {"action_mask": np.concatenate(self._masks)}, {}


for kind in KINDS:
    gymnasium.register(f"Showing{kind}-v0", Showing, kwargs={"kind": kind})
