import pytest
import torch

from benchmarks.training.counting import counted
from fastrnn._rl.returns import estimate_advantages


@pytest.mark.parametrize("steps", [1, 2, 3, 16, 17, 1000])
def test_advantages_take_a_round_for_each_doubling(steps):
    rewards, zeros = torch.randn(steps, 3, 1, dtype=torch.float64), torch.zeros(steps, 3, 1)
    done = torch.rand(steps, 3, 1) < 2 / steps
    with counted() as counts:
        found = estimate_advantages(rewards, zeros, zeros, zeros == 0, done, 0.99, 0.95)
    assert counts.ops.total() <= 16 + 3 * steps.bit_length()
    later = 0
    for step in reversed(range(steps)):
        later = rewards[step] + 0.99 * 0.95 * later * ~done[step]
        torch.testing.assert_close(found[step], later, rtol=1e-5, atol=1e-5)
