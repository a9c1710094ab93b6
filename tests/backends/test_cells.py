"""The cells' records, an unknown cell, and what is particular to ReLU."""

from unittest import mock

import pytest
import torch
from torch import nn

from fastrnn._cells import CELLS
from fastrnn._kernels import cpu, reference, segments, triton
from fastrnn._kernels.contract import Call
from fastrnn._kernels.cuda import routes
from fastrnn._ops import ops, shapes
from tests.oracle import (
    ALL_CELLS,
    Problem,
    as_hx,
    assert_close,
    by_episode,
    device_of,
    pair,
    parts,
    state,
    tf32,
)

ROUTES = [
    *(pytest.param("cpu", name) for name in cpu.INSTRUCTION_SETS),
    *(pytest.param("cuda", route.name) for route in routes.ROUTES),
    *(pytest.param("triton", route.name) for route in triton.ROUTES),
]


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


@pytest.mark.parametrize(
    ("backend", "message"),
    [("cpu", "csrc/cells.h, found mgu"), ("triton", "a cell of triton/kernels/cells.py")],
)
def test_a_record_without_arithmetic_is_an_error_in_the_kernels(backend, message):
    call = layer_and_call("gru")[1]._replace(cell="mgu")
    tensors = [None if each is None else each.to(device_of(backend)) for each in call[2:]]
    with (
        mock.patch.dict(CELLS, mgu=CELLS["gru"]._replace(name="mgu")),
        pytest.raises(RuntimeError, match=message),
    ):
        ops.forward(backend, "float32", False, *call[:2], *tensors[:-1])


@pytest.mark.device
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # NumPy, in the interpreter
@pytest.mark.parametrize(("backend", "route"), ROUTES)
def test_relu_treats_nan_and_zero_as_torch_does(backend, route):
    """A NaN passes, and lets the gradient pass. A sum of exactly zero stops it."""

    def solve(layer, device):
        torch.manual_seed(1)
        x = torch.randn(3, 3, 4)
        x[1, 0, 2], x[:, 1] = torch.nan, 0
        x = x.to(device).requires_grad_()
        with tf32():
            out, _ = layer.to(device)(x)
        return out.cpu(), torch.autograd.grad(out, x, torch.ones_like(out))[0].cpu()

    ours, theirs = pair("rnn_relu", bias=False)
    ours.backend = f"{backend}/{route}"
    found, expected = solve(ours, device_of(backend)), solve(theirs, "cpu")
    assert expected[0][1:, 0].isnan().all()
    assert expected[1][1:, 0].abs().min() > 0
    assert not found[1][:, 1].any()
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=2**-8, atol=2**-8)


@pytest.mark.device
@pytest.mark.parametrize(("backend", "route"), ROUTES)
def test_relus_state_may_outgrow_float16(backend, route):
    """With no negative number there is no kink to cross, and each step multiplies h by some 1e4."""

    def call(layer, x, hx, *masks):
        with torch.no_grad():
            for weight in layer.parameters():
                weight.abs_()
            layer.weight_hh_l0.mul_(2048)
        out, h = layer(x.abs(), hx.abs())
        assert h.min() > 1e10
        return out, h

    hidden = 64 if (backend, route) == ("triton", "resident") else 127
    problem = Problem("rnn_relu", 3, 2, hidden=hidden, done=None)
    with tf32():
        found = problem.solve(f"{backend}/{route}", call=call)
    assert_close(found, problem.solve(None, call=call), 2**-8)
