"""Each route, forced, against the oracle; and which of them a job takes on which card."""

import itertools
import re

import pytest
import torch

import fastrnn
from fastrnn._kernels import cuda
from fastrnn._kernels.cuda import arguments, programs
from fastrnn._kernels.cuda.routes import ROUTES
from tests import emulator
from tests.backends.cuda.jobs import absent_card, job, kernels
from tests.oracle import (
    ALL_CELLS,
    CELLS,
    GPU,
    Problem,
    assert_close,
    build,
    by_episode,
    relative_error,
    tf32,
)
from tests.rounding import assert_error_of_rounded_operands

DEVICE = "cuda" if GPU else "cpu"


def on_a_card(test):
    return pytest.mark.device(test if GPU else pytest.mark.emulated(test))


each_cell = pytest.mark.parametrize("cell", ALL_CELLS)
# In tf32 each cell costs the emulator a dozen more compilations.
each_cell_in_tf32 = pytest.mark.parametrize(
    "cell", [*CELLS, pytest.param("rnn_tanh", marks=pytest.mark.slow), "rnn_relu"]
)
each_route = pytest.mark.parametrize("route", [f"cuda/{route.name}" for route in ROUTES])


@on_a_card
@each_cell
@each_route
@pytest.mark.parametrize(
    "changes",
    [
        {"steps": 2, "rows": 1, "inputs": 1, "hidden": 1},
        {"rows": 67, "inputs": 37, "hidden": 23, "reset": 0.2, "strided": True, "seed": 1},
        {"rows": 19, "reset": 0.2, "options": {"batch_first": True, "bias": False}},
        {"done": None, "used": ("h",), "frozen": ("h0", "c0", "x")},
        {"done": "last", "reset": "first", "frozen": ("weight", "bias")},
        {"hidden": 32, "inputs": 16, "frozen": ("",)},
    ],
    ids=str,
)
def test_equals_the_oracle(route, cell, changes):
    Problem(cell, **changes).check(route)


@on_a_card
@each_cell
@pytest.mark.parametrize(
    ("route", "steps", "rows", "inputs", "hidden"),
    [
        ("row", 3, 2, 130, 127),  # an LSTM's fourth gate lies in shared memory
        ("stepwise", 1, 67, 5, 23),
        ("cublas", 2, 5, 3, 130),  # several blocks across
        ("cublas", 1, 5, 3, 40),
    ],
)
def test_equals_the_oracle_at_its_own_limits(route, cell, steps, rows, inputs, hidden):
    Problem(cell, steps, rows, inputs, hidden, reset=0.2).check(f"cuda/{route}")


@on_a_card
@each_cell_in_tf32
@pytest.mark.parametrize(
    "precision",
    [
        "tf32",
        pytest.param("bfloat16", marks=pytest.mark.cells_in_turn),
        pytest.param("float16", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    ("route", "hidden"),
    [
        *((route.name, 61) for route in ROUTES),
        ("row", 127),
        ("resident", 127),
        pytest.param("resident", 70, marks=pytest.mark.slow),
        pytest.param("row", 70, marks=pytest.mark.slow),
    ],
)
def test_error_is_that_of_rounded_operands(route, hidden, cell, precision):
    problem = Problem(cell, 3, 3 if route == "row" else 11, 17, hidden, reset=0.1)
    assert_error_of_rounded_operands(problem, f"cuda/{route}", precision)


@on_a_card
@each_cell_in_tf32
@pytest.mark.parametrize(
    ("precision", "hidden"),
    [("tf32", 61), ("tf32", 127), pytest.param("bfloat16", 61, marks=pytest.mark.cells_in_turn)],
)
def test_all_routes_round_alike(cell, precision, hidden):
    """They differ by the order of sums, which now and then tips a rounding."""
    dtype = getattr(torch, precision, torch.float32)
    layer = build(fastrnn, cell, 17, hidden, device=DEVICE, dtype=dtype)
    x = torch.randn(2, 8, 17, device=DEVICE, dtype=dtype)
    state = torch.randn(2, 1, 8, hidden, device=DEVICE, dtype=dtype)
    state = state.unbind() if cell == "lstm" else state[0]

    def run(route, x):
        layer.backend = f"cuda/{route}"
        return layer(x, state)[0]

    with tf32():
        trained = [run(route.name, x) for route in ROUTES]
        with torch.no_grad():
            acted = [run(route, x[:1]) for route in ("stepwise", "cublas")]
    step = 2**-11 if precision == "tf32" else torch.finfo(dtype).eps / 2
    for first, second in itertools.combinations(trained + acted, 2):
        assert relative_error(second, first[: len(second)]) < step / 8


@on_a_card
@each_cell_in_tf32
@each_route
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_nan_or_inf_stays_in_its_episode(route, cell, poison):
    """In tf32, where rounding and scaling could lose it or spread it."""
    layer = build(fastrnn, cell, 4, 127, backend=route, device=DEVICE)
    x, done = torch.randn(3, 2, 4, device=DEVICE), torch.zeros(3, 2, device=DEVICE).bool()
    done[:2, 1] = True
    elsewhere = torch.ones_like(done)
    elsewhere[1, 1] = False

    def run(x):
        x = x.clone().requires_grad_()
        with tf32():
            out, state = layer(x, done=done)
        (grad,) = torch.autograd.grad(out, x, torch.ones_like(out))
        return out, (out[elsewhere], grad[elsewhere], state)

    _, clean = run(x)
    x[1, 1] = poison
    out, found = run(x)
    assert out[1, 1].isnan().any()
    torch.testing.assert_close(found, clean, rtol=0, atol=0)


@on_a_card
@each_route
@pytest.mark.parametrize("cell", [*CELLS, "rnn_tanh"])
def test_an_infinite_input_saturates_the_gates_in_true_float32(route, cell):
    """The three tf32 products must meet neither `inf - inf` nor `inf * 0`."""

    def infinite(run):
        def call(layer, x, *rest):
            x = x.clone()
            x[1, 0, 2], x[3, 2, 0] = torch.inf, -torch.inf
            layer.weight_ih_l0.data[::2, 2] = 0.5  # which tf32 holds with no remainder
            return run(layer, x, *rest)

        return call

    problem = Problem(cell, frozen=("",))
    expected = problem.solve(None, call=infinite(by_episode))
    assert expected["out"].isfinite().all()
    assert_close(problem.solve(route, call=infinite(torch.nn.Module.__call__)), expected)


@pytest.mark.emulated
@each_route
def test_the_order_of_the_blocks_changes_no_bit(route):
    problem = Problem("gru", 3, 67, 5, 23 if route in ("cuda/row", "cuda/resident") else 39)
    with emulator.setting("last_block_first", 1):
        backwards = problem.solve(route)
    assert_close(backwards, problem.solve(route), tolerance=0)


@on_a_card
@pytest.mark.parametrize("cell", CELLS)  # one gate's weights fit the registers as they are
@pytest.mark.parametrize("scale", [0.0, 1e-9, 1e7])
def test_scaled_float16_operands_keep_float32s_range(cell, scale):
    """float16 holds neither 1e-9 nor 1e7. The state shrinks as the weights grow."""

    def call(layer, x, hx, *masks):
        with torch.no_grad():
            layer.weight_hh_l0.mul_(scale)
        shrunk = 1 / (scale or 1)
        out, state = layer(x, (hx[0] * shrunk, hx[1]) if cell == "lstm" else hx * shrunk)
        return out[:1], state

    problem = Problem(cell, 2, hidden=128, done=None, used=("out",))
    with tf32():
        found, expected = problem.solve("cuda/resident", call=call), problem.solve(None, call=call)
    names = ["out", "grad h0"]
    assert_close(*({name: result[name] for name in names} for result in (found, expected)), 2e-3)


@on_a_card
def test_scaled_float16_gradients_keep_each_rows_range():
    def call(layer, x, hx, *masks):
        out, state = layer(x, hx)
        return out * out.new_tensor([1e-20, 1, 1e20])[:, None], state

    problem = Problem("lstm", 3, 3, hidden=128, done=None, used=("out",))
    with tf32():
        found, expected = problem.solve("cuda/resident", call=call), problem.solve(None, call=call)
    for row in range(3):
        assert relative_error(found["grad h0"][:, row], expected["grad h0"][:, row]) < 2e-3


RTX_4090, H100, RTX_3060, T4 = (89, 128), (90, 132), (86, 28), (75, 40)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (("gru", 64, 16, 32, 128), ["row", "row", "resident", "row"]),
        (("gru", 200, 16, 32, 128), ["row", "resident", "resident", "row"]),
        (("lstm", 32, 512, 64, 128), ["row"] * 4),
        (("lstm", 1024, 16, 60, 64), ["resident", "resident", "resident", "row"]),
        (("lstm", 1024, 16, 60, 64, "float16"), ["resident"] * 4),
        (("lstm", 1024, 16, 60, 64, "float32"), ["row", "team", "row", "row"]),
        (("lstm", 64, 16, 60, 256), ["team"] * 4),
        (("lstm", 1024, 24, 48, 256), ["team"] * 4),
        (("lstm", 256, 24, 48, 512), ["team", "team", "stepwise", "team"]),
        (("lstm", 1024, 24, 48, 512), ["cublas"] * 4),
        (("lstm", 4, 128, 64, 1024), ["team", "team", "stepwise", "stepwise"]),
        (("lstm", 4, 128, 64, 1025), ["cublas"] * 4),
        (("lstm", 4096, 4, 256, 1024), ["cublas"] * 4),
        (("lstm", 4096, 1, 48, 256), ["stepwise"] * 4),
        (("lstm", 128, 1, 1024, 1024), ["stepwise"] * 4),
        (("lstm", 4096, 1, 256, 1024), ["cublas"] * 4),
    ],
    ids=str,
)
def test_the_choice_knows_the_card_and_the_rows(shape, expected):
    for its_card, name in zip((RTX_4090, H100, RTX_3060, T4), expected, strict=True):
        with absent_card(*its_card):
            assert cuda.routes_for(job(*shape))[0].name == name


@pytest.mark.parametrize("its_card", [H100, RTX_3060, T4])
@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)
def test_the_first_use_check_reaches_every_kernel_of_the_job(route, its_card):
    shapes = itertools.product((1, 40, 100, 5000), (1, 2, 9), (3, 300), (20, 128, 256, 400, 1024))
    cases = itertools.product(shapes, ("tf32", "float16"), (False, True))
    with absent_card(*its_card):
        for shape, precision, gradients in cases:
            real = job("lstm", *shape, precision, gradients)
            if route.serves(arguments.Geometry(real)):
                small = route.check_job(real)
                assert small.sizes[2:] == real.sizes[2:]
                assert kernels(route, small) == kernels(route, real)


def test_python_packs_the_fields_that_the_kernels_declare():
    text = re.sub("//.*", "", programs.sources()["cuda/kernels/problem.h"])
    structs = dict(re.findall(r"struct (\w+)[^{]*{([^}]*)}", text))
    layer, forward, backward = (
        tuple(re.findall(r"(\w+)[,;]", structs[name])) for name in ("Layer", "Forward", "Backward")
    )
    assert layer + forward == arguments.SIZES + arguments.FORWARD
    assert layer + backward == arguments.SIZES + arguments.BACKWARD
