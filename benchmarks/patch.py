"""A task for a camera and a memory, for `--env benchmarks.patch:Patch-v0`."""

from typing import Any

import gymnasium
import numpy as np

SIDE, PATCH, DELAY = 48, 8, 5
COLOURS = np.uint8([[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 0]])
NOISE = 32  # the background's pixels are below this


class Patch(gymnasium.Env):
    """The first frame shows a coloured patch anywhere. Naming its colour 5 steps later earns 1.

    Every other frame is noise alone, so a policy without memory earns 0.25.
    """

    observation_space = gymnasium.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(len(COLOURS))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._colour, self._steps = self.np_random.integers(len(COLOURS)), 0
        frame, (top, left) = self._noise(), self.np_random.integers(SIDE - PATCH + 1, size=2)
        frame[top : top + PATCH, left : left + PATCH] = COLOURS[self._colour]
        return frame, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        asked, self._steps = self._steps == DELAY, self._steps + 1
        return self._noise(), float(asked and action == self._colour), asked, False, {}

    def _noise(self) -> np.ndarray:
        return self.np_random.integers(NOISE, size=(SIDE, SIDE, 3), dtype=np.uint8)


gymnasium.register("Patch-v0", Patch)
