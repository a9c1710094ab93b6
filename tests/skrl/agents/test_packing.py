import numpy as np
import pytest
import torch
from gymnasium import spaces

from fastrnn.skrl._agents.common.packing import Packing
from fastrnn.skrl._models.parts import Pixels


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (np.uint8, [0, 1, 255]),
        (np.int8, [-128, 0, 127]),
        (np.bool_, [0, 1, 1]),
        (np.uint16, [0, 40_001, 65_535]),
        (np.float16, [-0.25, 0, 2048]),
    ],
)
def test_pixels_take_their_own_bytes_and_come_back_whole(dtype, values, rows):
    odd, image = Pixels(0, 255, (1, 1), np.uint8), Pixels(0, 1, (3, 1), dtype)
    packing = Packing(spaces.Dict(c=spaces.Box(-9, 9, (2,)), b=image, a=odd))
    given = torch.tensor([[row, *values, 0.1, -1e-30] for row in range(rows)])
    packed = packing.pack(given)
    first = (
        np.uint8(0).tobytes() + np.array(values, dtype).tobytes() + given[0, 4:].numpy().tobytes()
    )
    assert packed[0].numpy().tobytes() == first
    assert packing.row_bytes == len(first)
    assert torch.equal(packing.unpack(packed), given)


def test_an_unmarked_box_of_bytes_stays_in_float32():
    """A user's wrapper may scale the pixels, and leave the space as it was."""
    assert not Packing(spaces.Box(0, 255, (8, 8, 3), np.uint8)).saves_memory
