import contextlib
import random
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from fastrnn._cli import main

SAVE_FIGURE = "matplotlib.figure.Figure.savefig"
SPACES = {
    "Box": (
        spaces.Box(-9, 9, (2,), np.float64),
        spaces.Box(np.float32([0, -30]), np.float32([1, 9])),
    ),
    "Discrete": (spaces.Discrete(3), spaces.Discrete(4)),
    "MultiDiscrete": (
        spaces.Dict(b=spaces.MultiBinary(2), a=spaces.Discrete(2)),
        spaces.MultiDiscrete([2, 3]),
    ),
    "Unsorted": (
        spaces.Dict(velocity=spaces.MultiBinary(2), angle=spaces.Discrete(2)),
        spaces.Box(-30, 30, (2,)),
    ),
    "MultiBinary": (spaces.Discrete(2), spaces.MultiBinary(2)),
    "Offset": (spaces.Discrete(2), spaces.Discrete(3, start=-1)),
    "Text": (spaces.Sequence(spaces.Discrete(2)), spaces.Discrete(2)),
}


class Brief(gymnasium.Env):
    """Episodes of two to four steps, whose rewards depend on the actions."""

    def __init__(self, kind):
        self.observation_space, self.action_space = SPACES[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(2, 5)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.left -= 1
        return self.observe(), float(np.sum(action)) + self.left, self.left == 0, False, {}

    def observe(self):
        if isinstance(self.observation_space, spaces.Dict):
            values = self.np_random.integers(0, 2, 2), self.left % 2
            return dict(zip(self.observation_space.keys(), values, strict=True))
        shape = self.observation_space.shape
        return self.np_random.normal(size=shape) if shape else self.left % 2


for kind in SPACES:
    gymnasium.register(f"Brief{kind}-v0", Brief, kwargs={"kind": kind})


class Counting(gymnasium.Env):
    """Pays 1 a step. A `faulty` one shows a NaN, and pays an infinity, on its first two steps."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=None, faulty=False):
        self.length, self.faulty = length, faulty

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        fault = self.faulty and self.steps < 3
        reward = self.np_random.choice([np.inf, -np.inf]) if fault else 1.0
        return np.float32([np.nan if fault else 0]), reward, self.steps == self.length, False, {}


gymnasium.register(
    "Faulty-v0", Counting, kwargs={"length": 4, "faulty": True}, disable_env_checker=True
)
gymnasium.register("Endless-v0", Counting)
gymnasium.register("Ending-v0", Counting, kwargs={"length": 15})
gymnasium.register("Limited-v0", Counting, max_episode_steps=15)
gymnasium.register("LimitedInside-v0", lambda: gymnasium.make("Limited-v0"))


class Old(gymnasium.Env):
    """Draws on `RandomState` and the global generators, and counts how many of it are open."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,))
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    opened = most_opened = 0

    def __init__(self, length=3, pay=0.0, label=None, render_mode=None):
        assert length > 0
        self.length, self.pay, self.render_mode, Old.label = length, pay, render_mode, label
        Old.opened += 1
        Old.most_opened = max(Old.most_opened, Old.opened)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.generator = np.random.RandomState(seed)
        self.steps = 0
        return np.float32([self.generator.rand() + np.random.rand() + random.random()]), {}

    def step(self, action):
        self.steps += 1
        seen = np.float32([self.generator.rand()])
        return seen, self.pay + float(action[0] * seen[0]), False, self.steps == self.length, {}

    def render(self):
        return np.full((15, 17, 3), 50 * self.steps, np.uint8)

    def close(self):
        Old.opened -= 1


gymnasium.register("Old-v0", Old, disable_env_checker=True)


@pytest.fixture
def fastrnn(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, with short evaluations. Gives what it printed."""
    monkeypatch.chdir(tmp_path)
    for module in ("", ".train"):
        monkeypatch.setattr(f"fastrnn._cli{module}.EPISODES", 4)

    def run(line, status=0, renders=False):
        """Rendering the curve's image would take as long as all the rest."""
        try:
            with contextlib.nullcontext() if renders else mock.patch(SAVE_FIGURE):
                found = main(line.split() if isinstance(line, str) else line)
        except SystemExit as exit:
            found = exit.code
        printed = capsys.readouterr()
        assert found == status, printed.err
        run.errors = printed.err
        return printed.err if status in (1, 2) else printed.out

    return run
