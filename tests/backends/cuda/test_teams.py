"""Teams of blocks: their shapes, any split of their steps, their waits, and their first-use check.

test_kernels.py takes their meetings apart under ThreadSanitizer.
"""

import contextlib
import functools
import random
from unittest import mock

import pytest
import torch

import fastrnn
from fastrnn._kernels import cuda
from fastrnn._kernels.cuda.routes import Team
from fastrnn._ops import choice
from tests import emulator
from tests.backends.cuda.jobs import job
from tests.backends.stand_ins import warnings_of_ours
from tests.oracle import ALL_CELLS, Problem, assert_close, by_episode, tf32
from tests.rounding import assert_error_of_rounded_operands

pytestmark = pytest.mark.emulated
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
WIDE = Problem("lstm", 3, 3, 4, 129)  # a team of five


def assert_right(problem, backend, precision):
    if precision == "float32":
        problem.check(backend)
    else:
        assert_error_of_rounded_operands(problem, backend, precision)


@pytest.mark.cells_in_turn
@pytest.mark.parametrize("cell", ALL_CELLS)
@pytest.mark.parametrize(
    ("precision", "multiprocessors", "rows", "inputs", "hidden"),
    [
        ("tf32", 16, 70, 48, 256),  # two teams, whose last tiles are ragged
        ("float32", 20, 9, 601, 131),  # the input takes several sweeps
        ("bfloat16", 32, 3, 5, 250),
        slow("tf32", 128, 4, 64, 1024),
        slow("tf32", 128, 11, 1030, 1021),
        slow("float32", 33, 17, 512, 512),
        slow("float32", 128, 2, 20, 700),
        slow("float16", 64, 9, 1024, 1024),
        slow("float16", 16, 20, 70, 509),
    ],
)
def test_each_shape_equals_the_oracle(cell, precision, multiprocessors, rows, inputs, hidden):
    problem = Problem(cell, 3, rows, inputs, hidden, reset=0.2)
    with emulator.card_of(multiprocessors=multiprocessors):
        assert_right(problem, "cuda/team", precision)


@pytest.mark.parametrize("cell", ALL_CELLS)
@pytest.mark.parametrize("precision", ["tf32", slow("float16")])
@pytest.mark.parametrize("hidden", [23, slow(127), slow(255)])
def test_each_route_of_sm_75_equals_the_oracle(cell, precision, hidden):
    """Where tf32 is allowed, such a card has true float32, and its error."""
    problem = Problem(cell, 3, 9, 5, hidden, reset=0.2)
    with emulator.card_of(arch=75, multiprocessors=16):
        names = [route.name for route in cuda.routes_for(job(cell, 9, 3, 5, hidden, precision))]
        for name in names:
            if precision == "float16":
                assert_error_of_rounded_operands(problem, f"cuda/{name}", precision)
            else:
                with tf32():
                    problem.check(f"cuda/{name}")
    on_chip = {"row", "resident"} if precision == "float16" else {"row"}
    assert set(names) == {"team", "stepwise", "cublas"} | (on_chip if hidden <= 128 else set())


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("inputs", [5, slow(601)])
def test_any_split_of_the_steps_gives_the_same_bits(cell, inputs):
    problem = Problem(cell, 5, 19, inputs, 39, reset=0.2)
    expected, draws = problem.solve("cuda/stepwise"), random.Random(0)
    assert_close(expected, problem.solve(None))

    def cuts(route, steps):
        return [steps[0], *(step for step in steps[1:-1] if draws.random() < 0.4), steps[-1]]

    assert_close(problem.solve("cuda/team"), expected, tolerance=0)
    for _ in range(4):
        choice.forget()
        with mock.patch.object(Team, "cuts", cuts):
            assert_close(problem.solve("cuda/team"), expected, tolerance=0)


def test_a_second_backward_has_counters_of_its_own():
    layer, x = fastrnn.LSTM(4, 129, backend="cuda/team"), torch.randn(3, 3, 4)
    out, _ = layer(x)
    first, second = (
        torch.autograd.grad(out, layer.weight_hh_l0, torch.full_like(out, scale), retain_graph=True)
        for scale in (1, 2)
    )
    assert torch.equal(2 * first[0], second[0])


def test_the_launch_is_as_large_as_the_occupancy_allows():
    """The mock refuses a cooperative launch of more."""
    problem, grids = Problem("lstm", 2, 70, 4, 129), []
    for occupancy in (1, 2):
        choice.forget()
        with (
            emulator.setting("occupancy", occupancy),
            mock.patch.object(
                fastrnn._native, "cuda_pass", wraps=fastrnn._native.cuda_pass
            ) as made,
        ):
            problem.check("cuda/team")
        grids.append(
            [each[1] for call in made.mock_calls for each in call.args[1:] if each[6:] == (True,)]
        )
    assert grids == [[5, 5], [15, 15]]


def test_weights_and_a_state_that_are_off_alignment_are_right():
    def off_alignment(layer, *arguments):
        flat = torch.nn.utils.parameters_to_vector([torch.zeros(1), *layer.parameters()])
        torch.nn.utils.vector_to_parameters(flat[1:].detach(), layer.parameters())
        assert layer.weight_hh_l0.data_ptr() % 16
        return layer(*arguments)

    problem = Problem("lstm", inputs=16, hidden=32, strided=True, seed=1)
    assert_close(
        problem.solve("cuda/team", call=off_alignment), problem.solve(None, call=by_episode)
    )


def test_a_wait_that_runs_out_is_an_error(capfd):
    def one_member_never_arrives(text):
        text = text.replace("thread() == 0 && counters_", "thread() == 0 && blockIdx.x")
        return text.replace("kMostPolls = 1 << 27", "kMostPolls = 100")

    with (
        emulator.reloaded({"team.cuh": one_member_never_arrives}),
        pytest.raises(RuntimeError, match="CUDA_ERROR_LAUNCH_FAILED"),
    ):
        WIDE.solve("cuda/team")
    assert "waited in vain" in capfd.readouterr().err


@contextlib.contextmanager
def a_last_bit_off_in_backward():
    """Each result is within the tolerance, so only the comparison of bits finds it."""
    nudge = "grads_[i].h += sum;", "grads_[i].h += sum * (p_.counters ? 1.000001f : 1.0f);"
    with emulator.reloaded({"team_backward.cu": lambda text: text.replace(*nudge)}):
        yield


@contextlib.contextmanager
def no_cooperative_launch():
    with emulator.setting("multiprocessors", 0):
        yield


@pytest.mark.first_use
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (a_last_bit_off_in_backward, "one launch differs from a launch a step on this machine"),
        (no_cooperative_launch, "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE"),
    ],
)
def test_a_card_on_which_one_launch_fails_takes_a_launch_a_step_and_says_so(fault, reason):
    with fault(), warnings_of_ours() as ours:
        WIDE.check("cuda")
    (message,) = ours
    assert reason in message
    assert message.endswith("It takes route 'cuda/stepwise' instead")
