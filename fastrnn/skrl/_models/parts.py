"""Marks the parts of an observation that an agent treats specially, and finds their columns."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from skrl.utils.spaces.torch import compute_space_size


class Pixels(spaces.Box):
    """An image whose values always fit the space's dtype, so a memory stores it in that dtype."""


class ActionMask(spaces.Box):
    """One number for each choice of action, which is 0 where the choice is forbidden.

    For a MultiDiscrete, the choices of its first entry come first.
    """

    def __init__(self, choices: int) -> None:
        super().__init__(0, 1, (choices,), np.float32)
        self.is_unscaled = True


def is_unscaled(part: Any) -> bool:
    """Tells whether the observation scaler passes the part on unchanged."""
    return getattr(part, "is_unscaled", False)


def is_privileged(part: Any) -> bool:
    """Tells whether only the value or the critics read the part."""
    return getattr(part, "is_privileged", False)


def columns(space: Any, start: int = 0) -> Iterator[tuple[Any, slice]]:
    """Yields each innermost space, and its columns in skrl's flat form of an observation."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key in sorted(space.keys()) if isinstance(space, spaces.Dict) else range(len(space)):
            yield from columns(space[key], start)
            start += compute_space_size(space[key], occupied_size=True)
    elif space is not None:
        yield space, slice(start, start + compute_space_size(space, occupied_size=True))


def mask_columns(space: Any) -> slice | None:
    """Returns the columns of the space's `ActionMask`, if it has one."""
    return next((where for part, where in columns(space) if isinstance(part, ActionMask)), None)
