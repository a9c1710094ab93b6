"""Makes a task's environments."""

import sys
import warnings
from typing import Any

import gymnasium
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from torch import Tensor

from fastrnn._cli.pendulum import Pendulum
from fastrnn.skrl import wrap_env
from fastrnn.skrl._compat.runner import seed_environment
from fastrnn.skrl._models.actions import ActionBounds
from fastrnn.skrl._previous_step import PreviousStep


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def action_space(name: str | None) -> Any:
    """The task's action space. Raises ValueError if the command's policies cannot act in it."""
    env = make(name, 1, torch.device("cpu"), seed=0)
    space = env.action_space
    env.close()
    discrete = isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) and len(space.shape) < 2
    if not (isinstance(space, spaces.Box) or (discrete and not space.start.any())):
        raise ValueError(
            "expected actions that are a Box, or a Discrete or flat MultiDiscrete that starts at "
            f"0, found {space}: register the task with gymnasium's TransformAction around it"
        )
    return space


def make(
    name: str | None,
    count: int,
    device: torch.device,
    seed: int,
    previous_action: bool = False,
    previous_reward: bool = False,
    longest: int | None = None,
) -> Any:
    """Environments of a gymnasium id, or the built-in pendulum, whose observations are vectors."""
    env = (
        Pendulum(count, device, seed)
        if name is None
        else _gymnasium(name, count, device, seed, longest)
    )
    return _Task(env, previous_action, previous_reward)


def has_bounds(space: Any) -> bool:
    return isinstance(space, spaces.Box) and (space.bounded_below | space.bounded_above).any()


class _Task(PreviousStep):
    """Clips actions, since a Gaussian's have no bounds. PPO learns from those that it drew."""

    def __init__(self, env: Any, action: bool, reward: bool) -> None:
        super().__init__(env, action, reward)
        space = env.action_space
        self._clip = ActionBounds(space, env.device) if has_bounds(space) else None

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Any]:
        return super().step(self._clip(actions) if self._clip else actions)


def _gymnasium(name: str, count: int, device: torch.device, seed: int, longest: int | None) -> Any:
    if ":" in name and "" not in sys.path:
        sys.path.append("")  # `python -m fastrnn` finds a module in the working directory too
    within_the_step = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    wrappers = [_plain, lambda env: _Cut(env, longest)] if longest else [_plain]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")  # any error says the same
            vector: Any = gymnasium.make_vec(name, count, "sync", within_the_step, wrappers)
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        raise ValueError(
            f"cannot make the environment {name!r}: {str(error).rstrip('.')}. Give --env a "
            "gymnasium id, or module:Id if importing that module registers it"
        ) from error
    vector.device = device  # where skrl puts its tensors
    vector.reset(seed=seed * 2**16)  # rows take the seeds that follow
    env = wrap_env(vector, verbose=False)
    seed_environment(env, None)  # or skrl and the Runner would seed it again
    return env


def _plain(env: Any) -> Any:
    space = env.observation_space
    if not space.is_np_flattenable:
        raise ValueError(f"expected observations of a fixed size, found {space}")
    # `PreviousStep` takes these as they are, and makes a whole batch one-hot at once.
    ready = isinstance(space, (spaces.Box, spaces.MultiDiscrete)) and len(space.shape) == 1
    if not (ready or isinstance(space, spaces.Discrete)):
        env = gymnasium.wrappers.FlattenObservation(env)
        env.observation_space.parts = [("", space)]  # for the layout of an export
    return _WithoutInfo(env)


class _WithoutInfo(gymnasium.Wrapper):
    """Drops a step's info, since merging it across rows can take longer than the step itself."""

    def step(self, action: Any) -> Any:
        return *self.env.step(action)[:4], {}


class _Cut(gymnasium.Wrapper):
    """Ends an episode after `longest` steps, unless the task has a time limit of its own."""

    def __init__(self, env: Any, longest: int) -> None:
        super().__init__(env)
        while isinstance(env, gymnasium.Wrapper) and not isinstance(env, TimeLimit):
            env = env.env
        self._longest, self.has_cut = None if isinstance(env, TimeLimit) else longest, False

    def reset(self, **arguments: Any) -> Any:
        self._steps = 0
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        cut = self._steps == self._longest and not (terminated or truncated)
        self.has_cut |= cut
        return observation, reward, terminated, truncated or cut, info


def has_cut(env: Any) -> bool:
    """Whether `make`'s `longest` has ended an episode."""
    return hasattr(env, "get_attr") and any(env.get_attr("has_cut"))


def random_episode_length(name: str, most: int) -> int | None:
    """The steps of an episode of random actions, or None if it lasts longer than `most`."""
    with gymnasium.make(name) as env:
        env.reset(seed=0)
        env.action_space.seed(0)
        ended = (any(env.step(env.action_space.sample())[2:4]) for _ in range(most))
        return next((steps for steps, done in enumerate(ended, 1) if done), None)
