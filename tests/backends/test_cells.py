"""The cells' records, and the two backends in plain torch that read them."""

import pytest
import torch
from torch import nn

from fastrnn._backends import reference, segments, shapes
from fastrnn._backends.contract import Call
from fastrnn._cells import CELLS
from tests.oracle import ALL_CELLS, as_hx, by_episode, parts, state


def layer_and_call(cell):
    layer = CELLS[cell].build(nn, 4, 6)
    h, c = (*parts(state(cell, 1, 3, 6)), None)[:2]
    done, reset = torch.rand(2, 5, 3) < 0.3
    return layer, Call(cell, False, torch.randn(5, 3, 4), done, reset, h, c, *layer.parameters())


def test_the_oracle_knows_every_cell():
    assert tuple(CELLS) == ALL_CELLS


@pytest.mark.parametrize("cell", CELLS)
def test_a_record_describes_torchs_layer(cell):
    layer, call = layer_and_call(cell)
    assert layer.mode.lower() == cell
    assert len(layer.weight_hh_l0) == CELLS[cell].gates * 6
    assert len(parts(layer(call.x)[1])) == CELLS[cell].states


@pytest.mark.parametrize("solve", [reference.unroll, segments.run_layer])
@pytest.mark.parametrize("cell", CELLS)
def test_plain_torch_serves_every_cell(cell, solve):
    layer, call = layer_and_call(cell)
    hx = as_hx([part for part in (call.h, call.c) if part is not None])
    out, final = solve(call)
    expected = by_episode(layer, call.x, hx, call.done, call.reset)
    torch.testing.assert_close((out, as_hx(final)), expected)


@pytest.mark.parametrize("take", [shapes.describe, shapes.measure, segments.run_layer])
def test_an_unknown_cell_with_three_gates_is_not_a_gru(take):
    with pytest.raises(ValueError, match=r"cell .* found '?mgu"):
        take(layer_and_call("gru")[1]._replace(cell="mgu"))
