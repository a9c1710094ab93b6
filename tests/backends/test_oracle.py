"""One suite for every backend. With no GPU, Triton is interpreted and CUDA is emulated."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrnn
from tests.oracle import (
    ALL_CELLS,
    GPU,
    Problem,
    as_hx,
    assert_close,
    build,
    by_episode,
    device_of,
    parts,
    relative_error,
)

pytestmark = [
    pytest.mark.device,
    pytest.mark.cells_in_turn("triton"),
    pytest.mark.parametrize("backend", ["reference", "cpu", "triton", "cuda", "segments"]),
    pytest.mark.parametrize("cell", ALL_CELLS),
]

masks = st.sampled_from([0.3, None, "first", "last", 1.0, 0.0])


@pytest.fixture
def layer(cell, backend):
    return build(fastrnn, cell, 4, 6, backend=backend, device=device_of(backend))


@pytest.fixture
def x(backend):
    return torch.randn(6, 3, 4, device=device_of(backend))


@pytest.mark.slow_if_interpreted
@settings(max_examples=settings().max_examples * 2 // 5)  # for each of 20 backends and cells
@given(data=st.data())
def test_any_problem(cell, backend, data):
    compiled = GPU and backend == "triton"  # where each new I or H costs seconds
    options = {
        "num_layers": st.integers(1, 2),
        "bias": st.booleans(),
        "batch_first": st.booleans(),
        "bidirectional": st.booleans(),
    }
    problem = st.builds(
        Problem,
        cell=st.just(cell),
        steps=st.integers(1, 4 if backend == "triton" else 12),
        rows=st.integers(1, 20),
        inputs=st.just(17) if compiled else st.integers(1, 40),
        hidden=st.just(17) if compiled else st.integers(1, 70),
        options=st.fixed_dictionaries(options),
        done=masks,
        reset=masks,
        with_state=st.booleans(),
        strided=st.booleans(),
        seed=st.integers(0, 1000),
    )
    data.draw(problem).check(backend)


@pytest.mark.parametrize("mask", ["done", "reset"])
@pytest.mark.parametrize("where", ["first", "last", 1.0])
def test_mask_at_the_first_the_last_and_every_step(cell, backend, mask, where):
    Problem(cell, 3, options={"bidirectional": True}, **{"done": None, mask: where}).check(backend)


@pytest.mark.parametrize(
    ("steps", "rows", "inputs", "hidden"),
    [
        (1, 1, 1, 1),
        (3, 2, 3, 128),
        pytest.param(2, 3, 3, 256, marks=pytest.mark.slow_if_interpreted),
        (3, 2, 3, 257),
        pytest.param(2, 33, 3, 260, marks=pytest.mark.slow_if_interpreted),
        pytest.param(1, 70, 3, 100, marks=pytest.mark.slow_if_interpreted),
    ],
)
def test_sizes_either_side_of_a_tiling(cell, backend, steps, rows, inputs, hidden):
    Problem(cell, steps, rows, inputs, hidden).check(backend)


@pytest.mark.cells_in_turn
@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize(
    ("steps", "rows", "hidden"), [(2, 3, 400), (2, 3, 1024), (300, 2, 8), (4, 300, 8)]
)
def test_large_sizes(cell, backend, steps, rows, hidden):
    Problem(cell, steps, rows, 5, hidden, done=0.05).check(backend)


@pytest.mark.parametrize("used", [("out",), ("h",), ("h", "c")])
def test_absent_gradients(cell, backend, used):
    Problem(cell, used=used).check(backend)


@pytest.mark.parametrize(
    "frozen", [("x",), ("h0", "c0"), ("h0",), ("weight", "bias"), ("weight_hh", "x"), ("",)]
)
def test_frozen_inputs(cell, backend, frozen):
    Problem(cell, frozen=frozen).check(backend)


def test_no_rows(layer, x):
    x = x[:, :0].requires_grad_()
    out, state = layer(x, done=x.new_zeros(6, 0))
    out.sum().backward()
    assert out.shape == (6, 0, 6)
    assert all(part.shape == (1, 0, 6) for part in parts(state))
    assert not any(parameter.grad.any() for parameter in layer.parameters())


def test_two_calls_chained_equal_one(layer, x):
    done = torch.rand(6, 3, device=x.device) < 0.4
    whole, state = layer(x, done=done)
    for cut in (1, 3, 5):
        head, middle = layer(x[:cut], done=done[:cut])
        tail, end = layer(x[cut:], middle, done=done[cut:])
        torch.testing.assert_close((torch.cat([head, tail]), end), (whole, state))


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # NumPy, in the interpreter
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_nan_or_inf_stays_in_its_episode(layer, x, poison):
    done = torch.zeros(6, 3, dtype=torch.bool, device=x.device)
    done[1, 1] = done[3, 1] = True
    elsewhere = torch.ones_like(done)
    elsewhere[2:4, 1] = False

    def run(x):
        x = x.clone().requires_grad_()
        out, state = layer(x, done=done)
        (grad,) = torch.autograd.grad(out, x, torch.ones_like(out))
        return out, (out[elsewhere], grad[elsewhere], state)

    _, clean = run(x)
    x[2, 1] = poison
    out, found = run(x)
    assert out[2:4, 1].isnan().any()
    torch.testing.assert_close(found, clean, rtol=0, atol=0)


def test_reset_drops_a_state_of_nan(cell, layer, x):
    hx = as_hx([x.new_full((1, 3, 6), float("nan"))] * (1 + (cell == "lstm")))
    reset = x.new_zeros(6, 3)
    reset[0] = 1
    torch.testing.assert_close(layer(x, hx, reset=reset), layer(x), rtol=0, atol=0)


@pytest.mark.parametrize("scale", [1e-6, 1e-2, 30.0])
def test_activations_near_zero_and_saturated(cell, layer, x, scale):
    """Without biases, a tiny input gives a tiny output, whose relative error is tanh's."""
    for name in ("bias_ih_l0", "bias_hh_l0"):
        torch.nn.init.zeros_(getattr(layer, name))
    exact = build(torch.nn, cell, 4, 6, dtype=torch.float64)
    exact.load_state_dict(layer.state_dict())
    assert relative_error(layer(x * scale)[0], exact((x * scale).cpu().double())[0]) < 1e-5
    assert layer(x * 1e30)[0].isfinite().all()


@pytest.mark.parametrize("steps", [1, 3])
def test_results_may_be_changed_in_place(cell, backend, steps):
    def zero_state(layer, *arguments):
        out, state = layer(*arguments)
        kept = [part.clone() for part in parts(state)]
        for part in parts(state):
            part.zero_()
        return out.mul_(1), as_hx(kept)

    problem = Problem(cell, steps, done=None)
    assert_close(problem.solve(backend, call=zero_state), problem.solve(None))


@pytest.mark.parametrize("inference", [False, True])
def test_masks_may_be_overwritten_before_backward(cell, backend, inference):
    def reuse_masks(layer, x, hx, *masks):
        with torch.inference_mode(inference):
            masks = [mask.clone() for mask in masks]
        results = layer(x, hx, *masks)
        with torch.inference_mode(inference):
            for mask in masks:
                mask.logical_not_()
        return results

    problem = Problem(cell, 3, reset=0.2)
    assert_close(problem.solve(backend, call=reuse_masks), problem.solve(None))


def test_backward_twice_and_from_a_sum(layer, x):
    out, _ = layer(x)
    summed = torch.autograd.grad(out.sum(), list(layer.parameters()), retain_graph=True)
    dense = torch.autograd.grad(out, list(layer.parameters()), torch.ones_like(out))
    torch.testing.assert_close(summed, dense)


def test_second_derivatives(cell, backend):
    def with_penalty(run):
        def call(layer, x, *rest):
            out, state = run(layer, x, *rest)
            (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
            return out * slope.square().sum(-1, keepdim=True), state

        return call

    problem = Problem(cell, options={"num_layers": 2})
    found = problem.solve(backend, call=with_penalty(torch.nn.Module.__call__))
    assert_close(found, problem.solve(None, call=with_penalty(by_episode)))


@pytest.mark.slow_if_interpreted
def test_results_repeat_bit_for_bit(cell, backend):
    problem = Problem(cell, 4, 40, 17, 17, options={"num_layers": 2, "dropout": 0.5})
    assert_close(problem.solve(backend), problem.solve(backend), tolerance=0)


def test_rollout_equals_training(cell, backend):
    problem = Problem(cell)
    found = dataclasses.replace(problem, frozen=("",)).solve(backend)
    trained = problem.solve(backend)
    assert_close(found, {name: trained[name] for name in found}, tolerance=0)
