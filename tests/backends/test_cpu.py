"""The C++ kernels on each instruction set, and each way of sharing work among threads."""

import concurrent.futures
import copy
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrnn
from fastrnn._kernels import cpu
from tests.oracle import (
    ALL_CELLS,
    ELMAN_CELLS,
    Problem,
    as_hx,
    assert_close,
    build,
    by_episode,
    parts,
    poisoned_memory,
    relative_error,
)

pytestmark = pytest.mark.parametrize("cell", ALL_CELLS)


@pytest.fixture(params=cpu.INSTRUCTION_SETS)
def _each_instruction_set(request, monkeypatch):
    monkeypatch.setattr(cpu, "routes_for", lambda job: [cpu._Route(request.param)])


@functools.cache
def exact(cell, sizes):
    """Solved once for all instruction sets, and on one thread, which such small calls prefer."""
    torch.set_num_threads(1)
    return Problem(cell, *sizes, done=0.1).solve(None)


@pytest.mark.cells_in_turn
@pytest.mark.usefixtures("_each_instruction_set")
@given(
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 20), st.integers(1, 70), st.integers(1, 140)),
    threads=st.integers(1, 4),
    batch_first=st.booleans(),
    strided=st.booleans(),
)
def test_any_size(cell, sizes, threads, batch_first, strided):
    problem = Problem(cell, *sizes, options={"batch_first": batch_first}, strided=strided)
    torch.set_num_threads(1)
    expected = problem.solve(None)
    torch.set_num_threads(threads)
    assert_close(problem.solve("cpu"), expected)


@pytest.mark.cells_in_turn
@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((3, 211, 20, 40), id="teams of rows, several blocks each"),
        pytest.param((60, 2, 70, 130), id="one team, several chunks"),
        pytest.param((2, 101, 3, 450), id="one team for large weights, several blocks"),
        pytest.param((2, 2, 300, 300), id="weights not packed"),
        pytest.param((1, 20, 530, 70), id="weights packed a panel at a time"),
        pytest.param((12, 1, 70, 130), id="one row across several panels"),
        pytest.param((2, 3, 900, 530), id="longer chunks for huge weights"),
    ],
)
def test_each_plan_on_any_number_of_threads(cell, sizes):
    problem = Problem(cell, *sizes, done=0.1)
    expected = exact(cell, sizes)
    for threads in (1, 2, 3, 5):
        torch.set_num_threads(threads)
        found = problem.solve("cpu")
        assert_close(found, expected)
        assert_close(problem.solve("cpu"), found, tolerance=0)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize(("inputs", "hidden"), [(3, 20), (530, 275)])
def test_a_rollout_of_any_rows_equals_the_training_pass_bit_for_bit(cell, inputs, hidden):
    layer = build(fastrnn, cell, inputs, hidden, backend="cpu")
    x = torch.randn(4, 70, inputs)
    trained, _ = layer(x)
    for rows, threads in ((1, 1), (1, 2), (2, 1), (3, 3), (11, 1), (16, 2), (70, 1)):
        torch.set_num_threads(threads)
        state = None
        for step in range(len(x)):
            with torch.no_grad():
                out, state = layer(x[step, None, :rows], state)
            assert torch.equal(out[0], trained[step, :rows])


@pytest.mark.usefixtures("_each_instruction_set")
def test_activations_are_accurate_and_bounded_at_every_scale(cell):
    layer = build(fastrnn, cell, 1, 2, bias=False, backend="cpu")
    exact = build(torch.nn, cell, 1, 2, bias=False, dtype=torch.float64)
    with torch.no_grad():
        # The second unit's candidate is negated, so that open gates meet both of its signs.
        layer.weight_ih_l0.fill_(1)[1 if cell in ELMAN_CELLS else 5] = -1
        exact.load_state_dict(layer.state_dict())
        sizes = torch.cat([torch.logspace(-20, 20, 2000), torch.linspace(0, 20, 8000)])
        x = torch.cat([sizes, -sizes]).view(1, -1, 1)
        out = layer(x)[0]
        torch.testing.assert_close(out.double(), exact(x.double())[0], rtol=1e-6, atol=2e-7)
    assert out.abs().max() <= 1 or cell == "rnn_relu"


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(1, 1, 3, 70), (1, 9, 5, 37), (9, 100, 17, 50)])
def test_16_bits_give_the_results_of_float32_rounded_as_torch_rounds(cell, dtype, sizes):
    steps, rows, inputs, hidden = sizes
    layer = build(fastrnn, cell, inputs, hidden, backend="cpu", dtype=dtype)

    def draw(*shape):
        """From float16's denormals to its overflow, a scale for each row."""
        return (torch.randn(shape) * torch.logspace(-8, 4.2, rows)[:, None]).to(dtype)

    x, grad = draw(steps, rows, inputs), draw(steps, rows, hidden)
    state = [draw(1, rows, hidden) for _ in range(1 + (cell == "lstm"))]

    def solve(layer, x, grad, *state):
        leaves = [tensor.requires_grad_() for tensor in (x, *state)] + list(layer.parameters())
        with poisoned_memory():
            out, final = layer(x, as_hx(state))
            return out, *parts(final), *torch.autograd.grad(out, leaves, grad)

    wide = solve(copy.deepcopy(layer).float(), *(t.float() for t in (x, grad, *state)))
    expected = [result.to(dtype) for result in wide]
    found = solve(layer, x, grad, *state)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("rows", [1, 9])
def test_forward_writes_all_that_it_saves(cell, rows):
    layer = build(fastrnn, cell, 4, 3, backend="cpu")
    with poisoned_memory():
        out, _ = layer(torch.randn(2, rows, 4))
    assert not any(t.isnan().any() for t in out.grad_fn.saved_tensors if t is not None)


def test_a_graph_of_16_bit_gradients_is_also_built_in_float32(cell):
    layer = build(fastrnn, cell, 4, 6, backend="cpu", dtype=torch.bfloat16)
    x = torch.randn(30, 3, 4, dtype=torch.bfloat16, requires_grad=True)
    total = layer(x)[0].sum()
    replayed = torch.autograd.grad(total, x, create_graph=True)[0]
    assert relative_error(replayed, torch.autograd.grad(total, x)[0]) < 5e-4


def test_seventy_thousand_rows(cell):
    """One step leaves no boundary inside, so torch can take all rows in one call."""
    problem = Problem(cell, 1, 70_000, done=None)
    expected = problem.solve(None, call=lambda layer, x, hx, *masks: layer(x, hx))
    assert_close(problem.solve("cpu"), expected)


def test_calls_from_several_threads(cell):
    layer = build(fastrnn, cell, 40, 130, backend="cpu")
    exact = build(torch.nn, cell, 40, 130, dtype=torch.float64)
    exact.load_state_dict(layer.state_dict())
    inputs = torch.randn(8, 20, 4, 40).unbind()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(layer, inputs))
    for x, (out, _) in zip(inputs, results, strict=True):
        assert relative_error(out, by_episode(exact, x.double())[0]) < 1e-5


def test_the_caller_keeps_its_denormals(cell):
    build(fastrnn, cell, 4, 6, backend="cpu")(torch.randn(5, 3, 4))
    assert torch.tensor(1e-30) * 1e-10 > 0


@pytest.mark.skipif("OpenMP" not in torch.__config__.parallel_info(), reason="torch has no pool")
def test_borrows_torchs_threads(cell):
    assert cpu.THREADED
