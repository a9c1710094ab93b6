"""Makes a task's environments, and measures an agent on them."""

import sys
import warnings
from typing import Any

import gymnasium
import torch
from gymnasium import spaces
from torch import Tensor

from fastrnn._cli.pendulum import Pendulum
from fastrnn.skrl import wrap_env
from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.runner import seed_environment
from fastrnn.skrl._models.actions import ActionBounds
from fastrnn.skrl._previous_step import PreviousStep
from fastrnn.skrl._runner.export import likeliest

_LONGEST_EPISODE = 10_000  # in an evaluation, for a task that has no time limit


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
) -> Any:
    """Environments of a gymnasium id, or the built-in pendulum, whose observations are vectors."""
    env = Pendulum(count, device, seed) if name is None else _gymnasium(name, count, device, seed)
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


def _gymnasium(name: str, count: int, device: torch.device, seed: int) -> Any:
    if ":" in name and "" not in sys.path:
        sys.path.append("")  # `python -m fastrnn` finds a module in the working directory too
    within_the_step = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")  # any error says the same
            vector: Any = gymnasium.make_vec(name, count, "sync", within_the_step, [_plain])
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


def evaluate(agent: Any, env: Any, episodes: int | None = None) -> Tensor:
    """Each episode's return, taking the mean or likeliest action; by default one for each row.

    Every row plays its share to the end: the first episodes to finish would be the short ones.
    """
    rows = env.num_envs
    agent._evaluate()
    for model in agent.models.values():
        model.eval()
    agent.reset_states()
    returns = []
    observations, _ = env.reset()
    left = (torch.arange(episodes or rows, device=env.device) % rows).bincount()[:, None]
    totals, ages = torch.zeros(2, rows, 1, dtype=torch.float64, device=env.device)
    while left.any():
        actions, outputs = agent._act({api.OBSERVATIONS: observations}, 0, 0)
        if "net_output" in outputs:
            actions = likeliest(outputs["net_output"], env.action_space)
        observations, rewards, *ended, _ = env.step(outputs.get("mean_actions", actions))
        totals, ages = totals + rewards, ages + 1
        done = ended[0] | ended[1] | (ages == _LONGEST_EPISODE)
        if done.any():
            counted = done & (left > 0)
            returns.append(totals[counted])
            left = left - counted.long()
            totals, ages = totals.masked_fill(done, 0), ages.masked_fill(done, 0)
            agent.reset_states(done)
    return torch.cat(returns)
