"""Appends the previous action and reward to an environment's observations."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from skrl.envs.wrappers.torch import Wrapper
from skrl.utils.spaces.torch import flatten_tensorized_space, unflatten_tensorized_space
from torch import Tensor

from fastrnn.skrl._compat import environments


class PreviousStep(Wrapper):
    """Appends the previous action and reward to each observation.

    A vector grows longer, and a discrete observation becomes a one-hot vector first. Any other
    keeps its structure, so that a model can still find its parts: a `Tuple` gains members, a `Dict`
    gains keys, and an image becomes the key "observation" of a `Dict`.
    """

    def __init__(self, env: Any, action: bool, reward: bool) -> None:
        if not isinstance(env, Wrapper):
            raise ValueError(
                "expected a single-agent environment for previous_action and previous_reward, "
                f"found {type(env).__name__}: append them to each agent's observation yourself"
            )
        super().__init__(env)
        self._inner = env
        self._encode_action = _OneHot(env.action_space, env.device) if action else None
        widths = {"previous_action": self._encode_action.width} if self._encode_action else {}
        widths |= {"previous_reward": 1} if reward else {}
        self._previous = {
            name: torch.zeros(env.num_envs, width, device=env.device)
            for name, width in widths.items()
        }
        self._encode_observation: _OneHot | None = None
        self._space = self._widened(env.observation_space, widths)

    def _widened(self, space: Any, widths: dict[str, int]) -> Any:
        added = {name: _vectors(width) for name, width in widths.items()}
        for name, vector in added.items():  # `export_policy` names the inputs by their `parts`
            vector.parts = [(name, self.action_space if "action" in name else _vectors(1))]
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple([*space, *added.values()])
        if isinstance(space, spaces.Dict):
            if taken := sorted(added.keys() & space.keys()):
                raise ValueError(
                    f"expected observations without the key {taken[0]!r}, found {space}: rename "
                    f"it, or leave out {taken[0]}=True"
                )
            return spaces.Dict({**space, **added})
        if isinstance(space, spaces.Box) and len(space.shape) > 1:
            return spaces.Dict({"observation": space, **added}) if added else space
        if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
            self._encode_observation = _OneHot(space, self.device)
        joined = _vectors(spaces.flatdim(space) + sum(widths.values()))
        joined.parts = [("", space), *added.items()]
        return joined

    def reset(self) -> tuple[Tensor, Any]:
        if not environments.ignores_reset(self._inner):
            self._previous = {name: torch.zeros_like(x) for name, x in self._previous.items()}
        observations, infos = self._inner.reset()
        return self._joined(observations), infos

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Any]:
        previous = {}
        if self._encode_action:  # a copy, and first: an environment may change actions in place
            previous["previous_action"] = self._encode_action(actions)
        observations, rewards, terminated, truncated, infos = self._inner.step(actions)
        if "previous_reward" in self._previous:
            previous["previous_reward"] = rewards.detach().float()
        self._previous = previous
        infos = self._with_joined_finals(infos, observations, truncated)
        if not environments.waits_for_reset(self._inner):
            done = terminated.logical_or(truncated)
            self._previous = {name: x.masked_fill(done, 0) for name, x in previous.items()}
        return self._joined(observations), rewards, terminated, truncated, infos

    def _with_joined_finals(self, infos: Any, observations: Tensor, ended: Tensor) -> Any:
        """Appends to each final observation the action and reward of its episode's last step."""
        if (given := environments.by_key(infos).get(environments.FINAL_OBS)) is None:
            return infos
        if not (finals := environments.final_observations(infos, {"": observations}, ended)):
            return infos
        joined: Any = self._joined(finals[""])
        if isinstance(given, dict) and "critic" in given:
            joined = given | {"policy": joined}
        return environments.with_entry(infos, environments.FINAL_OBS, joined)

    def _joined(self, observations: Tensor) -> Tensor:
        space = self._inner.observation_space
        if isinstance(space, spaces.Dict):  # which skrl lays out in the order of its sorted keys
            parts = unflatten_tensorized_space(space, observations.float()) | self._previous
            flat: Tensor = flatten_tensorized_space(parts)
            return flat
        if self._encode_observation:
            observations = self._encode_observation(observations)
        return torch.cat([observations.float(), *self._previous.values()], dim=1)

    def state(self) -> Any:
        return self._inner.state()

    def render(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner.render(*args, **kwargs)

    def close(self) -> None:
        self._inner.close()

    observation_space = property(lambda self: self._space)
    # skrl's own properties would ask the innermost environment, and miss its wrapper's answers.
    action_space = property(lambda self: self._inner.action_space)
    state_space = property(lambda self: self._inner.state_space)
    num_envs = property(lambda self: self._inner.num_envs)
    device = property(lambda self: self._inner.device)


def _vectors(width: int) -> Any:
    return spaces.Box(-np.inf, np.inf, (width,))


class _OneHot:
    """Copies skrl's flat values of a space, with each discrete column made one-hot."""

    def __init__(self, space: Any, device: torch.device) -> None:
        columns = [(i, value) for i, values in enumerate(_columns(space)) for value in values]
        self.width = len(columns)
        self._sources = torch.tensor([i for i, _ in columns], device=device)
        self._values = torch.tensor([value for _, value in columns], device=device).float()
        self._continuous = self._values.isnan()

    def __call__(self, flat: Tensor) -> Tensor:
        x = flat.detach().reshape(len(flat), -1).to(self._values).index_select(1, self._sources)
        return torch.where(self._continuous, x, x == self._values)


def _columns(space: Any) -> Iterator[Any]:
    """Yields the values that each column of skrl's flat form can take, or NaN for any."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key in sorted(space.keys()) if isinstance(space, spaces.Dict) else range(len(space)):
            yield from _columns(space[key])
    elif isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        for start, count in zip(np.ravel(space.start), np.ravel(counts), strict=True):
            yield range(int(start), int(start) + int(count))
    else:
        yield from [[np.nan]] * spaces.flatdim(space)
