"""Clips actions to their Box, and converts them to and from the units that a network sees."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.hooks import Inputs

# A network sees each range as plus and minus this: two deviations of an untrained Gaussian.
_SPAN = 2.0
# float32 must hold an action's square, and about a hundred values within its range.
_LARGEST_BOUND, _NARROWEST_SHARE = 1e15, 2.0**-16


def float32_bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns a Box's flat bounds in float32, rounded inwards, and infinite where missing."""
    bounds = []
    for bound, bounded, outwards in (
        (space.low, space.bounded_below, -np.inf),
        (space.high, space.bounded_above, np.inf),
    ):
        exact = np.where(bounded, bound.astype(np.float64), outwards).ravel()
        with np.errstate(over="ignore"):
            near = exact.astype(np.float32)
        outside = near < exact if outwards < 0 else near > exact
        bounds.append(np.where(outside, np.nextafter(near, np.float32(-outwards)), near))
    return bounds[0], bounds[1]


def is_whole(space: Any) -> bool:
    """Tells whether the space is a Box of integers or booleans."""
    return isinstance(space, spaces.Box) and space.dtype.kind != "f"


def with_limit(space: Any, limit: float) -> Any:
    """Returns the Box, with plus and minus `limit` for the bounds that it lacks."""
    low = np.where(space.bounded_below, space.low, -limit)
    high = np.where(space.bounded_above, space.high, limit)
    if (low > high).any():
        raise ValueError(
            f"expected an action_limit beyond the bounds that the actions have, {space}, found "
            f"{limit}: raise it in the policy's configuration"
        )
    return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype)


class ActionBounds:
    """Clips flat actions to a Box."""

    def __init__(self, space: Any, device: torch.device) -> None:
        self.low, self.high = (torch.tensor(x, device=device) for x in float32_bounds(space))

    def __call__(self, actions: Tensor) -> Tensor:
        return actions.clamp(self.low, self.high)


class ActionScale:
    """Converts between a Box's flat actions and a network's units. Pickled models hold one.

    A network's 0 is the centre of a range. An action that lacks a bound keeps its own units. The
    network's 0 is then the action's 0, or further in if that is too close to the other bound.
    """

    def __init__(self, space: Any, device: torch.device) -> None:
        self.whole, self._clip = is_whole(space), ActionBounds(space, device)
        low, high = (bound.astype(np.float64) for bound in float32_bounds(space))
        low, high = low - self.whole / 2, high + self.whole / 2  # an equal share for each integer
        _check_fits_float32(space, low, high)
        bounded = np.isfinite(high - low)
        centre = np.clip(0, low + _SPAN, high - _SPAN)
        centre[bounded] = (low[bounded] + high[bounded]) / 2
        unit = np.where(bounded, (high - low) / (2 * _SPAN), 1)
        unit = np.where(unit > 0, unit, np.maximum(np.abs(centre), 1))  # for a constant action
        span = np.where(bounded, _SPAN, np.inf)
        self.network_space = _box(-span, span)
        self.drawn_space = _box(centre - unit * span, centre + unit * span)  # before `nearest`
        self._centre, self._unit = (torch.tensor(x, device=device).float() for x in (centre, unit))

    def to_network(self, actions: Tensor) -> Tensor:
        return (actions - self._centre) / self._unit

    def from_network(self, outputs: Tensor) -> Tensor:
        return self._centre + self._unit * outputs

    def nearest(self, actions: Tensor) -> Tensor:
        """Returns the nearest actions that the Box contains."""
        return self._clip(actions.round() if self.whole else actions)


def _box(low: np.ndarray, high: np.ndarray) -> Any:
    return spaces.Box(low.astype(np.float32), high.astype(np.float32))


def _check_fits_float32(space: Any, low: np.ndarray, high: np.ndarray) -> None:
    size = np.abs(np.nan_to_num([low, high], posinf=0, neginf=0)).max(axis=0)
    narrowest = np.maximum(size * _NARROWEST_SHARE, 1 / _LARGEST_BOUND)
    narrow = (high - low < narrowest) & (space.low != space.high).ravel()
    if not len(size) or (narrow | (low > high) | (size > _LARGEST_BOUND)).any():
        raise ValueError(
            f"expected actions that float32 can explore, found {space}: a finite bound may be at "
            f"most {_LARGEST_BOUND:g}, and a range no narrower than {_NARROWEST_SHARE:.1g} of its "
            f"bounds or than {1 / _LARGEST_BOUND:g}. Rescale the actions inside the environment"
        )


class ScaledActions:
    """Converts a model's actions between the task's units and its network's `ActionScale`.

    Log-probabilities and entropies stay in the network's units, so they do not depend on a range.
    `act` returns what was drawn, which an agent stores, and sends on as `action_scale.nearest`.
    """

    action_scale: ActionScale
    gives_actions: bool  # True for a policy, and for a model that a policy and a value share

    def act(self, inputs: Inputs, role: str = "") -> Any:
        scale = self.action_scale
        if inputs.get("taken_actions") is not None:
            inputs = inputs | {"taken_actions": scale.to_network(inputs["taken_actions"])}
        returned = super().act(inputs, role=role)  # type: ignore[misc]
        if role == "value" or not self.gives_actions:
            return returned
        drawn, outputs = api.unpack(returned)
        mean = scale.nearest(scale.from_network(outputs.get("mean_actions", drawn)))
        return api.pack(scale.from_network(drawn), outputs | {"mean_actions": mean})
