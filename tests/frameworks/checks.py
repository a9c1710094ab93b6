"""What the tests of all adapters ask. The oracle is the stock framework, from the same seed."""

import contextlib
import itertools
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.frameworks.setups import Sizes, difference
from tests import mock_gpu

SMALL = Sizes(6, 8, 8, mlp=(8,), observations=5, actions=2, minibatches=2, ends=0.3)
TINY = SMALL._replace(environments=4, steps=4, window=2)  # since the mock GPU emulates kernels
ON_A_GPU = [
    pytest.mark.device,
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error:fastrnn leaves", "error:.*cannot be a CUDA graph"),
    pytest.mark.filterwarnings("error:The AccumulateGrad node's stream"),
]


def networks(*cells):
    """Every cell with one and two layers, and with rare and frequent episode ends."""
    cases = itertools.product(cells, (1, 2), (0.02, 0.4))
    sizes = [SMALL._replace(cell=cell, layers=layers, ends=ends) for cell, layers, ends in cases]
    return pytest.mark.parametrize("sizes", sizes, ids=lambda s: f"{s.cell}-{s.layers}-{s.ends}")


def assert_learns_as_stock(train, tolerance=1e-5):
    """`train(ours)` returns the weights before and after."""
    (start, stock), (our_start, ours) = train(False), train(True)
    assert list(ours) == list(stock)
    assert all(our_start[name].equal(start[name]) for name in start)
    assert difference(ours, stock, start) <= tolerance
    recurrent = {name: stock[name] for name in stock if "_l0" in name or "_l1" in name}
    # They may be equal and unchanged: rsl_rl 2.3.1 leaves a student's memory out of its optimiser.
    is_equal = recurrent and all(ours[name].equal(stock[name]) for name in recurrent)
    assert is_equal or difference(ours, recurrent, start) <= tolerance


def assert_declines(train, match, tolerance=0):
    """It warns once, and learns what stock does: bit for bit, unless another layer is served."""
    with pytest.warns(UserWarning, match=f"fastrnn leaves .*{match}") as caught:
        assert_learns_as_stock(train, tolerance)
    assert sum(bool(re.search(match, str(each.message))) for each in caught) == 1


class Reads(TorchDispatchMode):
    """Counts what would be reads from a GPU, also where the tensors are on the CPU."""

    count = 0

    def __enter__(self):
        tolist = torch.Tensor.tolist

        def counted(tensor):
            self.count += 1
            return tolist(tensor)

        torch.Tensor.tolist = counted
        return super().__enter__()

    def __exit__(self, *failure):
        del torch.Tensor.tolist
        return super().__exit__(*failure)

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        checks_deviation = op is torch.ops.aten.normal.Tensor_Tensor
        self.count += checks_deviation or op.__name__.startswith(("_local_scalar", "nonzero"))
        return op(*arguments, **keywords or {})


@contextlib.contextmanager
def counting():
    """Yields a dict that then holds the mock GPU's counts. On a real one it stays empty."""
    names = ("graph_launches", "syncs") if mock_gpu.RUNNING else ()
    before, counts = {name: mock_gpu.count(name) for name in names}, {}
    yield counts
    counts |= {name: mock_gpu.count(name) - before[name] for name in names}


def assert_replays_equal_eager_steps(train, replays, count=None, graphs=1):
    """`train(cuda_graph)` returns what it has learnt. A real GPU sums in no fixed order."""
    eager = train(False)
    assert not replays
    tolerance = 0 if mock_gpu.RUNNING else 1e-4
    torch.testing.assert_close(train(True), eager, rtol=tolerance, atol=tolerance)
    assert set(replays) == {graphs}
    assert count in (None, len(replays))
