"""Makes a task's environments."""

import copy
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from fastrnn._cli.observations import in_form
from fastrnn._cli.pendulum import Pendulum
from fastrnn._cli.processes import Processes
from fastrnn.skrl import wrap_env
from fastrnn.skrl._compat.runner import seed_environment
from fastrnn.skrl._models.actions import ActionBounds
from fastrnn.skrl._previous_step import PreviousStep

VECTORS = {"sync": gymnasium.vector.SyncVectorEnv, "async": Processes}
Wrap = Callable[[Any], Any]  # puts a gymnasium wrapper around one environment


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def check_actions(space: Any) -> None:
    """Raises ValueError if the command's policies cannot act in the space."""
    discrete = isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) and len(space.shape) < 2
    if not (isinstance(space, spaces.Box) or (discrete and not space.start.any())):
        raise ValueError(
            "expected actions that are a Box, or a Discrete or flat MultiDiscrete that starts at "
            f"0, found {space}: register the task with gymnasium's TransformAction around it"
        )


def make(
    name: str | None,
    count: int,
    device: torch.device,
    seed: int,
    previous_action: bool = False,
    previous_reward: bool = False,
    env_kwargs: dict[str, Any] | None = None,
    vectorization: str = "sync",
    outer: Wrap | None = None,
    observations: str = "flat",
    action_mask: str = "ignore",
) -> Any:
    """Makes environments of a gymnasium id, or with no name the built-in pendulum.

    `outer` wraps each of gymnasium's environments, after the command's own wrappers.
    """
    if name is None:
        return _Task(Pendulum(count, device, seed), previous_action, previous_reward)
    inner = functools.partial(in_form, form=observations, mask_source=action_mask)
    makers = [functools.partial(_one, name, env_kwargs or {}, inner, outer)] * count
    vector = VECTORS[vectorization](makers, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP)
    try:
        vector.device = device  # where skrl puts its tensors
        vector.reset(seed=[episode_seed(seed, row) for row in range(count)])
        env = wrap_env(vector, verbose=False)
        seed_environment(env, None)  # or skrl and the Runner would seed it again
        return _Task(env, previous_action, previous_reward)
    except BaseException:
        vector.close()
        raise


def episode_seed(seed: int, index: int) -> int:
    """Derives the seed of one environment, or of one episode of an evaluation, from a run's seed.

    It is under 2^32, which is the limit of NumPy's `RandomState` and of many simulators.
    """
    if max(seed, index) < 2**16:
        return seed * 2**16 + index
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0])


def has_bounds(space: Any) -> bool:
    return isinstance(space, spaces.Box) and (space.bounded_below | space.bounded_above).any()


class _Task(PreviousStep):
    """Clips each action to the task's bounds. PPO learns from the unclipped one that it drew."""

    def __init__(self, env: Any, action: bool, reward: bool) -> None:
        super().__init__(env, action, reward)
        space = env.action_space
        self._clip = ActionBounds(space, env.device) if has_bounds(space) else None

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Any]:
        return super().step(self._clip(actions) if self._clip else actions)


def _one(name: str, env_kwargs: dict[str, Any], inner: Wrap, outer: Wrap | None) -> Any:
    env = _WithoutInfo(inner(bare(name, env_kwargs)))
    return outer(env) if outer else env


def bare(name: str | None, env_kwargs: dict[str, Any]) -> Any:
    """Makes one environment of the task, with none of the command's wrappers."""
    if name is None:
        return Pendulum(1, torch.device("cpu"), seed=0)
    if ":" in name and "" not in sys.path:
        sys.path.append("")  # `python -m fastrnn` finds a module in the working directory too
    # A task may refuse an argument with any error. Otherwise its own errors keep their traceback.
    refusals = Exception if env_kwargs else (gymnasium.error.Error, ImportError, ValueError)
    try:
        if name.startswith("."):
            raise ImportError("a module's name cannot begin with a dot")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")  # any error says the same
            return gymnasium.make(name, **copy.deepcopy(env_kwargs))
    except refusals as error:
        advice = "Give --env a gymnasium id, or module:Id if importing that module registers it"
        if env_kwargs and not isinstance(error, (gymnasium.error.Error, ImportError)):
            advice = f"That is its {type(error).__name__} for the arguments {env_kwargs}"
        raise ValueError(
            f"cannot make the environment {name!r}: {str(error).rstrip('.')}. {advice}"
        ) from error


class _WithoutInfo(gymnasium.Wrapper):
    """Drops a step's info, since merging it across rows can take longer than the step itself."""

    def step(self, action: Any) -> Any:
        return *self.env.step(action)[:4], {}
