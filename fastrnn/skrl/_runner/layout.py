"""Describes where each part of an observation lies in a policy's flat input."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrnn.skrl._models import parts


def layout(space: Any) -> list[dict[str, Any]]:
    """Lists each part's `name`, `offset` and `size`, in order.

    A discrete part that is one-hot also has `one_hot`, the number of values of each of its
    entries, and `start`, their first values.
    """
    found, offset = [], 0
    for name, part, one_hot in _parts("", space, one_hot=False):
        size = int(spaces.flatdim(part) if one_hot else np.prod(part.shape))
        found.append({"name": name or "observation", "offset": offset, "size": size})
        if one_hot and isinstance(part, (spaces.Discrete, spaces.MultiDiscrete)):
            counts = part.n if isinstance(part, spaces.Discrete) else part.nvec
            found[-1] |= {
                "one_hot": np.ravel(counts).tolist(),
                "start": np.ravel(part.start).tolist(),
            }
        offset += size
    return found


def is_in_layout(part: Any) -> bool:
    """Tells the parts of an exported file's first input. A mask is an input of its own."""
    return not (isinstance(part, parts.ActionMask) or parts.is_privileged(part))


def _parts(name: str, space: Any, one_hot: bool) -> Iterator[tuple[str, Any, bool]]:
    """Yields each innermost part's name and space, and whether its discrete values are one-hot.

    skrl joins a Dict's members by sorted key. gymnasium keeps their order, and makes one-hots. A
    space that was flattened in gymnasium's way names its sources in the attribute `parts`.
    """
    if not is_in_layout(space):
        return
    if hasattr(space, "parts"):
        for own_name, part in space.parts:
            yield from _parts(own_name or name, part, one_hot=True)
    elif isinstance(space, (spaces.Dict, spaces.Tuple)):
        keys = range(len(space)) if isinstance(space, spaces.Tuple) else space.keys()
        for key in keys if one_hot else sorted(keys):
            yield from _parts(f"{name}.{key}" if name else str(key), space[key], one_hot)
    else:
        yield name, space, one_hot
