import functools

import pytest
import torch

from fastrnn import functional
from tests.oracle import (
    ALL_CELLS,
    Problem,
    as_hx,
    assert_close,
    build,
    by_episode,
    device_of,
    parts,
)

pytestmark = pytest.mark.parametrize("cell", ALL_CELLS)
ON_A_GPU = [pytest.param(name, marks=pytest.mark.slow_for_gru) for name in ("triton", "cuda")]


def function_of(cell):
    name, _, nonlinearity = cell.partition("_")
    function = getattr(functional, name)
    return functools.partial(function, nonlinearity="relu") if nonlinearity == "relu" else function


def in_place_of_the_module(function):
    def call(layer, x, hx, done, reset):
        hx = hx if hx is None else as_hx([part[0] for part in parts(hx)])
        out, state = function(x, hx, *layer.parameters(), done=done, reset=reset)
        return out, as_hx([part[None] for part in parts(state)])

    return call


def arguments(cell, **changes):
    gate_rows = {"lstm": 24, "gru": 18}.get(cell, 6)
    return {
        "x": torch.zeros(5, 3, 4),
        "hx": None,
        "weight_ih": torch.zeros(gate_rows, 4),
        "weight_hh": torch.zeros(gate_rows, 6),
    } | changes


@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_equals_the_oracle(cell, with_state, bias):
    problem = Problem(cell, options={"bias": bias}, reset=0.2, with_state=with_state)
    found = problem.solve("auto", call=in_place_of_the_module(function_of(cell)))
    assert_close(found, problem.solve(None))


@pytest.mark.parametrize("backend", ["reference", "cpu", "segments", *ON_A_GPU])
@pytest.mark.parametrize("absent", ["bias_ih", "bias_hh"])
def test_an_absent_bias_is_zero(cell, backend, absent):
    device = device_of(backend)
    layer = build(torch.nn, cell, 4, 6, device=device)
    torch.nn.init.zeros_(getattr(layer, f"{absent}_l0"))
    weights = {name[:-3]: weight for name, weight in layer.named_parameters() if absent not in name}
    x = torch.randn(5, 3, 4, device=device)
    outputs = function_of(cell)(x, None, **weights, backend=backend)[0], layer(x)[0]
    found, expected = ((out, torch.autograd.grad(out.sum(), weights.values())) for out in outputs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.device
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.slow_for_gru
def test_compiles_to_one_graph(cell, compiler):
    torch.compiler.reset()
    compiled = torch.compile(function_of(cell), fullgraph=True, backend=compiler)
    for changes in ({"with_state": False}, {"steps": 7, "rows": 2}, {"frozen": ("",)}):
        problem = Problem(cell, **changes)
        found = problem.solve("auto", call=in_place_of_the_module(compiled))
        assert_close(found, problem.solve(None))


@pytest.mark.slow_for_gru
def test_compiles_for_any_shape_with_one_tensor_in_several_places(cell):
    torch.compiler.reset()
    layer = build(torch.nn, cell, 6, 6)
    layer.weight_hh_l0, layer.bias_hh_l0 = weight, bias = layer.weight_ih_l0, layer.bias_ih_l0
    compiled = torch.compile(function_of(cell), fullgraph=True, dynamic=True, backend="aot_eager")
    for steps, rows in ((5, 3), (7, 2)):
        x, mask = torch.randn(steps, rows, 6), torch.rand(steps, rows) < 0.2
        outputs = (
            compiled(x, None, weight, weight, bias, bias, mask, mask)[0],
            by_episode(layer, x, None, mask, mask)[0],
        )
        found, expected = ((out, torch.autograd.grad(out.sum(), [weight, bias])) for out in outputs)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(5, 4)}, r"expected x to have 3 axes, found \[5, 4\]"),
        ({"x": torch.zeros(5, 3, 7)}, r"weight_ih of shape \[\d+, 7\], found \[\d+, 4\]"),
        ({"x": torch.zeros(5, 3, 0)}, "at least 1, found I=0"),
        ({"weight_hh": torch.zeros(7, 6)}, r"weight_hh of shape \[\d+, 6\], found \[7, 6\]"),
        ({"bias_hh": torch.zeros(5)}, r"bias_hh of shape \[\d+\], found \[5\]"),
        ({"done": torch.zeros(3, 5)}, r"done of shape \[5, 3\] .* found \[3, 5\]"),
    ],
)
def test_wrong_shapes(cell, backend, changes, message):
    with pytest.raises(ValueError, match=message):
        function_of(cell)(**arguments(cell, **changes), backend=backend)


def test_a_state_with_an_axis_of_layers(cell):
    hx = as_hx([torch.zeros(1, 3, 6)] * (1 + (cell == "lstm")))
    with pytest.raises(ValueError, match=r"state h of shape \[3, 6\], found \[1, 3, 6\]"):
        function_of(cell)(**arguments(cell, hx=hx))


def test_an_integer_input(cell):
    with pytest.raises(ValueError, match=r"floating-point input, found torch\.int64"):
        function_of(cell)(**arguments(cell, x=torch.zeros(5, 3, 4, dtype=torch.int64)))


@pytest.mark.parametrize("name", ["x", "weight_ih", "bias_ih"])
def test_not_a_tensor(cell, name):
    with pytest.raises(TypeError, match=f"expected {name} to be a tensor, found list"):
        function_of(cell)(**arguments(cell, **{name: [1.0]}))


def test_an_unknown_nonlinearity(cell):
    with pytest.raises(ValueError, match=f"'tanh' or 'relu', found '{cell}'"):
        functional.rnn(**arguments("rnn_tanh"), nonlinearity=cell)
