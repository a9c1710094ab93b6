import pytest
import torch

from benchmarks.arms import arms
from tests.oracle import ALL_CELLS, as_hx, assert_close, build, by_episode


@pytest.mark.parametrize("cell", ALL_CELLS)
@pytest.mark.parametrize("rate", [0, 0.3, 1])
@pytest.mark.parametrize("arm", ["fastrnn", "segment_loop", "split_and_pad", "step_loop"])
def test_an_arm_that_resets_equals_the_oracle(cell, rate, arm):
    layer = build(torch.nn, cell, 4, 6, num_layers=2)
    x, done = torch.randn(7, 5, 4), torch.rand(7, 5) < rate
    state = torch.randn(1 + (cell == "lstm"), 2, 5, 6).unbind()
    found = arms("cpu")[arm].prepare(layer, done)(x, state)
    hx = as_hx([part.double() for part in state])
    assert_close({"out": found}, {"out": by_episode(layer.double(), x.double(), hx, done)[0]})
