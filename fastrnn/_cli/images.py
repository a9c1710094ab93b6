"""Recognises an image by its space, and writes the convolutions that encode it."""

from typing import Any

import numpy as np
from gymnasium import spaces

_SMALLEST_SIDE = 4
_SMALLEST_GREY_SIDE = 16  # of floats: a smaller matrix is more often a table of features
_LARGE_SIDE = 32  # from here on, the first convolution takes blocks of 4 x 4 pixels
_LAST_SIDE = 4  # the convolutions halve an image until neither side is longer
_FEATURES = 64  # of each of an encoder's two paths


def is_image(space: Any) -> bool:
    """Recognises a grey image, one with channels first or last, or a stack of such frames."""
    if not isinstance(space, (spaces.Box, spaces.MultiBinary)) or len(space.shape) not in (2, 3, 4):
        return False
    shortest = min(_sides(space.shape))
    if len(space.shape) > 2 or space.dtype.itemsize == 1:
        return shortest >= _SMALLEST_SIDE
    one_range = all((bound == bound.flat[0]).all() for bound in (space.low, space.high))
    least = _SMALLEST_GREY_SIDE if space.bounded_below.all() else _LARGE_SIDE
    return bool(one_range and shortest >= least)


def encoder(name: str, source: str, space: Any, example: np.ndarray) -> list[dict[str, Any]]:
    """Writes the containers that turn the image at the expression `source` into features.

    After one convolution, a path of more convolutions tells where things are. A second path takes
    each channel's largest value, which tells what is in view wherever it is. The layers are small,
    since a CPU spends most of a run's time in them. The last container is called `name`.
    """
    side = max(sides := _sides(space.shape))
    if side >= _LARGE_SIDE:
        padding = 2 * any(each % 4 for each in sides)  # or the last pixels would be lost
        first, side = _convolution(16, 4, 4, padding), side // 4 + padding // 2
    else:
        first = _convolution(16, 3, 1, 1)
    halvings = []
    while side > _LAST_SIDE:
        halvings.append(_convolution(32, 3, 2, 1))
        side = -(-side // 2)
    pixels = f"{source}{_to_channels_first(space.shape)} / {_brightest(space, example):g}"
    maps, where, what = (f"{name}_{part}" for part in ("maps", "where", "what"))
    return [
        {"name": maps, "input": pixels, "layers": [first], "activations": "relu"},
        {
            "name": where,
            "input": maps,
            "layers": [*halvings, "flatten", _FEATURES, "layer_norm"],
            "activations": ["relu"] * len(halvings) + [None] * 3,
        },
        {"name": what, "input": f"{maps}.amax((2, 3))", "layers": [_FEATURES, "layer_norm"]},
        {"name": name, "input": f"concatenate([{where}, {what}])", "layers": []},
    ]


def _convolution(channels: int, kernel: int, stride: int, padding: int) -> dict[str, Any]:
    sizes = {"out_channels": channels, "kernel_size": kernel, "stride": stride, "padding": padding}
    return {"conv2d": sizes}


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    """Guesses whether the channels come last.

    Two equal neighbouring axes are the sides. Failing that, the shorter end is the channels.
    """
    first, middle, last = shape[-3:]
    return first == middle or (middle != last and last <= first)


def _sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[-3:-1] if len(shape) > 2 and _has_channels_last(shape) else shape[-2:]


def _to_channels_first(shape: tuple[int, ...]) -> str:
    """Writes the calls that give `[rows, channels, height, width]`. Frames become channels."""
    if len(shape) == 2:
        return ".unsqueeze(1)"
    if len(shape) == 3:
        return ".permute(0, 3, 1, 2)" * _has_channels_last(shape)
    return ".permute(0, 1, 4, 2, 3)" * _has_channels_last(shape) + ".flatten(1, 2)"


def _brightest(space: Any, example: np.ndarray) -> float:
    """Returns the space's bound, or the example's largest value where the bound says little.

    MiniGrid declares bytes up to 255 and shows codes up to 10. Other tasks declare float32's range.
    """
    bound = float(np.abs(np.array([space.low, space.high], float)).max())
    seen = float(np.abs(np.nan_to_num(np.array(example, float), posinf=0, neginf=0)).max())
    if seen:
        return bound if bound / 16 <= seen <= bound else seen
    return bound if 0 < bound < 2**16 else 1
