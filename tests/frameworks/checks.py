"""What the tests of all adapters ask. The oracle is the stock framework, from the same seed."""

import itertools
import re

import pytest

from benchmarks.frameworks.setups import Sizes, difference

SMALL = Sizes(6, 8, 8, mlp=(8,), observations=5, actions=2, minibatches=2, ends=0.3)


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
