"""Random actions, and the noise that a deterministic policy's actions get."""

from typing import Any

import gymnasium
import torch
from skrl.models.torch import Model
from skrl.utils.spaces.torch import flatten_tensorized_space, tensorize_space
from torch import Tensor
from torch.distributions import Normal

from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.hooks import Inputs


class RandomActions:
    """In place of `Model.random_act`, which draws the same at every call in skrl 2, and gives every
    action the first one's bounds in 1.4. They follow torch's seed.
    """

    def __init__(self) -> None:
        self._spaces: dict[int, Any] = {}  # by their rows

    def __call__(self, policy: Any, inputs: Inputs) -> Tensor:
        if getattr(policy.random_act, "__func__", None) is not Model.random_act:
            return policy.random_act(inputs, role="policy")[0]  # type: ignore[no-any-return]
        rows, space = len(inputs[api.OBSERVATIONS]), policy.action_space
        if rows not in self._spaces:
            self._spaces[rows] = gymnasium.vector.utils.batch_space(space, rows)
            self._spaces[rows].seed(torch.initial_seed())
        drawn = tensorize_space(space, self._spaces[rows].sample(), device=policy.device)
        actions: Tensor = flatten_tensorized_space(drawn)
        return actions.float() if actions.is_floating_point() else actions


class ActionBounds:
    def __init__(self, space: Any, device: torch.device) -> None:
        if not isinstance(space, gymnasium.spaces.Box):
            raise ValueError(f"expected a Box of actions for TD3 or DDPG, found {space}: use PPO")
        self._low, self._high = (
            torch.tensor(bound, dtype=torch.float32, device=device).flatten()
            for bound in (space.low, space.high)
        )

    def __call__(self, actions: Tensor) -> Tensor:
        return actions.clamp(self._low, self._high)


class _UncheckedNormal(Normal):
    """`Normal.sample` reads its deviation back from a GPU, to check its sign."""

    sample = Normal.rsample


def stop_reads(noise: Any) -> None:
    """For skrl's two kinds of noise. They draw what they drew before."""
    if type(normal := getattr(noise, "distribution", None)) is Normal:
        noise.distribution = _UncheckedNormal(normal.loc, normal.scale, validate_args=False)
