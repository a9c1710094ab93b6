"""Random actions, noise, and the check that an agent can explore its actions."""

from typing import Any

import gymnasium
import numpy as np
import torch
from skrl.models.torch import Model
from skrl.resources.noises.torch import GaussianNoise, OrnsteinUhlenbeckNoise
from skrl.utils.spaces.torch import flatten_tensorized_space, tensorize_space
from torch import Tensor
from torch.distributions import Normal

from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.hooks import Inputs
from fastrnn.skrl._models import calls
from fastrnn.skrl._models.actions import ActionBounds, float32_bounds, is_whole

_REACH = 3  # how far from its mean an untrained policy explores: three deviations of 1


class RandomActions:
    """Draws uniform actions, which follow torch's seed.

    `Model.random_act` will not do. In skrl 2 it repeats its draws, and in 1.4 it uses the first
    action's bounds for all actions.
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
        actions: Tensor = flatten_tensorized_space(drawn).reshape(rows, -1)
        return actions.float() if actions.is_floating_point() else actions


def check_actions(policy: Any, space: Any) -> None:
    """Refuses a Box of actions that an untrained policy could not explore."""
    if not isinstance(space, gymnasium.spaces.Box):
        return
    advice = "set models.scale_actions to True in a Runner's configuration, or"
    if is_whole(space):
        raise ValueError(
            f"expected actions of a floating dtype, found {space}, to which the policy's would be "
            f"cut off: {advice} round them in gymnasium's TransformAction"
        )
    low, high = float32_bounds(space)
    if (low > _REACH).any() or (high < -_REACH).any():
        first = _first_action(policy)
        if (first < low - _REACH).any() or (first > high + _REACH).any():
            raise ValueError(
                f"expected a policy that starts within the actions {space}, found one that starts "
                f"at {first.round(2)}: {advice} wrap the task in gymnasium's RescaleAction"
            )


def _first_action(policy: Any) -> np.ndarray:
    """Returns the policy's mean action for an observation of zeros."""
    states = calls.zero_states(policy)
    inputs = calls.zero_inputs(policy, states[0].shape[1] if states else 1) | {"rnn": states}
    del inputs["taken_actions"]
    devices = [policy.device] if policy.device.type == "cuda" else []
    with torch.no_grad(), torch.random.fork_rng(devices):
        actions, outputs = calls.act(policy, inputs, "policy")
    first: np.ndarray = outputs.get("mean_actions", actions)[0].float().cpu().numpy()
    return first


class AddNoise:
    """Adds noise to actions, and clips the sum to a Box.

    `relative` noise is measured in half ranges of each action. An unbounded action keeps its own
    units.
    """

    def __init__(self, space: Any, device: torch.device, relative: bool, noise: Any) -> None:
        self._space, self._clip, self._deviation = space, ActionBounds(space, device), 0.0
        half_ranges = self._clip.high / 2 - self._clip.low / 2
        self._unit = half_ranges.nan_to_num(posinf=1) if relative else 1
        if not relative and isinstance(noise, (GaussianNoise, OrnsteinUhlenbeckNoise)):
            self._deviation = noise.distribution.scale.max().item()  # of the first step's noise
            if isinstance(noise, OrnsteinUhlenbeckNoise):
                self._deviation *= noise.sigma * noise.base_scale

    def __call__(self, actions: Tensor, noise: Tensor) -> Tensor:
        return self._clip(actions + self._unit * noise)

    def check(self) -> None:
        """Refuses noise that suits a wide action, and would keep a narrow one at its bounds."""
        deviation, (low, high) = self._deviation, float32_bounds(self._space)
        half_ranges = (high / 2 - low / 2)[high > low]
        if (half_ranges < deviation).any() and (half_ranges > deviation).any():
            raise ValueError(
                f"expected noise that fits each action's range, found a deviation of {deviation:g} "
                f"for the actions {self._space}, which would keep a narrow one at its bounds: set "
                "relative_noise to True, and give the noise in half ranges"
            )


class _UncheckedNormal(Normal):
    """A Normal whose `sample` skips the check of its deviation, which would read from the GPU."""

    sample = Normal.rsample


def stop_reads(noise: Any) -> None:
    """Makes skrl's two kinds of noise draw the same numbers with no read from the device."""
    if type(normal := getattr(noise, "distribution", None)) is Normal:
        noise.distribution = _UncheckedNormal(normal.loc, normal.scale, validate_args=False)
