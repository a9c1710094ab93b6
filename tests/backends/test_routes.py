"""Which route serves a call, its check before first use, and what follows when it fails."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import BaseTorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastrnn
from fastrnn._kernels import gpu
from fastrnn._ops import choice, preferences, verify
from tests import emulator
from tests.backends import stand_ins
from tests.backends.stand_ins import CHECKED_ROWS, StandIn, job, one_warning, warnings_of_ours
from tests.oracle import ALL_CELLS, GPU, Problem, assert_close, by_episode, pair, tf32
from tests.processes import python

pytestmark = pytest.mark.first_use
CPU, DEVICE = torch.device("cpu"), torch.device("cuda:0" if GPU else "cpu")
BOTH = [("forward", "float32"), ("backward", "float32")]


@pytest.fixture
def routes(monkeypatch):
    """Two for "cuda", then one for "triton"."""
    monkeypatch.setattr("tests.oracle.GPU", False)
    first, second, third = StandIn("first"), StandIn("second"), StandIn("third")
    with stand_ins.installed(cuda=[first, second], triton=[third]):
        yield first, second, third


def raising(error, at="forward", rows=None):
    def fault(stage, job, filled):
        if stage == at and rows in (None, job.sizes.rows):
            raise error

    return fault


def scaling(at, field, factor=1.001):
    return lambda stage, job, filled: stage == at and getattr(filled, field).mul_(factor)


def capturing():
    return mock.patch.object(gpu, "is_capturing", return_value=True)


def test_every_route_is_listed_and_can_be_forced(routes):
    routes[0].serves = lambda job: job.sizes.rows > 3
    names = [candidate.name for candidate in choice.candidates(job(CPU), "cuda", "triton")]
    assert names == ["cuda/first", "cuda/second", "triton/third"]
    Problem("gru").check("triton/third")
    Problem("gru", rows=4).check("cuda/second")
    assert [route.passes for route in routes] == [[], BOTH, BOTH]
    with pytest.raises(RuntimeError, match=r"'cuda/first' cannot serve this call"):
        Problem("gru").solve("cuda/first")


@pytest.mark.parametrize(("preferred", "index"), [("triton/third", 2), ("cuda/gone", 0)])
def test_a_saved_preference_comes_first_if_it_can_serve(monkeypatch, routes, preferred, index):
    monkeypatch.setattr(preferences, "load", lambda device: mock.Mock(get=lambda key: preferred))
    Problem("gru").check("auto")
    assert routes[index].passes == BOTH


@pytest.mark.parametrize("backend_name", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (scaling("forward", "out"), "differ from the reference by 1.0e-03"),
        (scaling("forward", "c", torch.nan), "differ from the reference by nan"),
        (scaling("backward", "x"), "differ from the reference"),
        (lambda stage, job, grads: stage == "backward" and grads.weights[-1:].zero_(), "differ"),
        (raising(SyntaxError("a typo"), "prepare"), "SyntaxError: a typo"),
        (raising(RuntimeError("no launch"), "backward"), "no launch"),
        (raising(RuntimeError("too large"), "prepare", rows=3), "too large"),
    ],
)
def test_a_faulty_route_gives_way_to_the_next(routes, backend_name, fault, message):
    routes[0].fault = fault
    with one_warning(message):
        Problem("lstm").check(backend_name)
        Problem("lstm", steps=4).check(backend_name)
    assert [route.passes for route in routes] == [[], BOTH * 2, []]


def test_a_named_backend_whose_routes_all_fail_says_why_of_each(routes):
    routes[0].fault, routes[1].fault = raising(RuntimeError("no launch")), scaling("forward", "h")
    message = r"'cuda' cannot serve.*'cuda/first'.*no launch.*'cuda/second'.*differ.*GRU,B=19"
    with pytest.raises(RuntimeError, match=message):
        Problem("gru").solve("cuda")
    assert not routes[2].passes


def test_a_later_failure_of_the_same_backend_is_not_silent(routes):
    def fault(stage, job, filled):
        if job.cell == "gru":
            raise RuntimeError("no launch")
        scaling("forward", "h")(stage, job, filled)

    routes[0].fault = fault
    with one_warning("no launch"):
        Problem("gru").check("auto")
    with one_warning("differ from the reference"):
        Problem("lstm").check("auto")


@pytest.mark.parametrize("mode", [contextlib.nullcontext, BaseTorchDispatchMode])
def test_a_launch_that_fails_after_its_check(routes, mode):
    Problem("gru").check("auto")
    routes[0].fault = raising(RuntimeError("no launch"))
    with one_warning("no launch"), mode():
        found = Problem("gru").solve("auto")
    assert_close(found, Problem("gru").solve(None))
    assert [route.passes for route in routes] == [BOTH, BOTH, []]


@pytest.mark.parametrize(("at", "rows"), [("prepare", None), ("backward", None), ("forward", 3)])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("cuModuleLoadData failed with CUDA_ERROR_OUT_OF_MEMORY"),
        RuntimeError("cublasGemmEx failed with status 3"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
)
def test_running_out_of_memory_disables_no_route(routes, error, at, rows):
    routes[0].fault = raising(error, at, rows)
    with pytest.raises(torch.OutOfMemoryError):
        Problem("gru").solve("auto")
    routes[0].fault = StandIn.fault
    Problem("gru").check("auto")
    assert [route.passes for route in routes] == [BOTH, [], []]


def test_a_launch_into_a_broken_capture_disables_no_route(routes):
    Problem("gru").check("auto")
    routes[0].fault = raising(RuntimeError("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"))
    with capturing(), pytest.raises(RuntimeError, match="CAPTURE_INVALIDATED"):
        Problem("gru").solve("auto")
    routes[0].fault = StandIn.fault
    Problem("gru").check("auto")
    assert routes[0].passes == BOTH * 2


def test_a_device_fault_in_a_check_names_the_route_and_the_way_around(monkeypatch, routes):
    lost = RuntimeError("CUDA error: an illegal memory access was encountered\nFor debugging")
    routes[0].fault = raising(lost)
    with mock.patch.object(verify, "_wait_for", side_effect=lost):
        message = r"fastrnn's route 'cuda/first' crashed.*illegal memory.*backend='triton'"
        with pytest.raises(RuntimeError, match=message):
            Problem("gru").solve("auto")
    Problem("gru").check("triton")


def test_no_route_is_checked_during_graph_capture(routes):
    with capturing(), one_warning("before graph capture"):
        Problem("gru").check("auto")
    assert not any(route.passes for route in routes)
    Problem("gru").check("auto")
    with capturing():
        Problem("gru", steps=4).check("auto")
    assert routes[0].passes == BOTH * 2


def test_a_warm_up_with_gradients_serves_a_capture_without_them(routes):
    routes[0].serves = lambda job: job.gradients
    Problem("gru").check("auto")
    with capturing(), warnings_of_ours() as ours:
        Problem("gru", frozen=("",)).check("auto")
    assert (ours, routes[1].passes) == ([], BOTH[:1])


def compiled(layer):
    torch.compiler.reset()
    gru = torch.compile(fastrnn.functional.gru, fullgraph=True, dynamic=True, backend="aot_eager")
    return lambda x: gru(x, None, *layer.parameters())


@pytest.mark.parametrize("way", ["eager", "mode", "compiled"])
def test_backward_has_the_route_and_the_precision_of_its_forward(routes, way):
    routes[0].serves = lambda job: job.precision == "float32"
    layer = fastrnn.GRU(4, 6)
    run = compiled(layer) if way == "compiled" else layer
    with BaseTorchDispatchMode() if way == "mode" else contextlib.nullcontext():
        with tf32():
            out, _ = run(torch.randn(5, 3, 4))
        out.sum().backward()
    assert [route.passes for route in routes[:2]] == [
        [],
        [("forward", "tf32"), ("backward", "tf32")],
    ]


def test_compiled_code_keeps_its_own_masks_for_backward():
    torch.compiler.reset()
    gru = torch.compile(fastrnn.functional.gru, fullgraph=True, backend="aot_eager")
    layer, x, done = torch.nn.GRU(4, 6), torch.randn(5, 3, 4), torch.rand(5, 3) < 0.3
    outs = (
        gru(x.requires_grad_(), None, *layer.parameters(), done)[0],
        by_episode(layer, x, None, done)[0],
    )
    done.logical_not_()
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in outs))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_reads_the_saved_boundaries_and_not_the_masks(batch_first, create_graph):
    ours, theirs = pair("gru", batch_first=batch_first)
    x, masks = torch.randn(5, 3, 4, requires_grad=True), torch.rand(2, 5, 3) < 0.3
    outs = ours(x, None, *masks)[0], by_episode(theirs, x, None, *masks)[0]
    masks.logical_not_()
    grads = [torch.autograd.grad(out.sum(), x, create_graph=create_graph) for out in outs]
    torch.testing.assert_close(*grads)


def test_compiled_code_takes_the_route_for_the_rows_that_it_is_run_with(routes):
    routes[0].serves = lambda job: job.sizes.rows < 8
    layer = fastrnn.GRU(4, 6)
    run = compiled(layer)
    for rows in (3, 9):
        x = torch.randn(5, rows, 4, requires_grad=True)
        outs = run(x)[0], torch.nn.GRU.forward(layer, x)[0]
        torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), x)) for out in outs))
    assert [route.passes for route in routes] == [BOTH, BOTH, []]


@pytest.mark.parametrize(
    ("mode", "checks"),
    [(torch.inference_mode, 1), (torch.enable_grad, 2), (lambda: torch.autocast("cpu"), 2)],
)
def test_a_check_runs_once_in_any_mode_and_leaves_the_random_state_alone(routes, mode, checks):
    layer, x = fastrnn.GRU(4, 6), torch.randn(5, 3, 4)
    before = torch.get_rng_state()
    with mock.patch.object(verify, "error", wraps=verify.error) as error, mode():
        layer(x), layer(x[:2]), layer(x[:, :2])
    assert [call.args[0].job.sizes.rows for call in error.mock_calls] == [CHECKED_ROWS] * checks
    assert routes[0].passes == BOTH[:1] * 3
    assert torch.equal(torch.get_rng_state(), before)


def test_a_check_in_a_thread_that_outlives_the_main_one():
    code = """if True:
        import threading, torch
        from fastrnn._ops import choice
        from fastrnn._ops import verify
        from tests.backends.stand_ins import job
        candidate = next(choice.candidates(job(torch.device("cpu")), "cpu"))
        def train():
            threading.main_thread().join()
            print(verify.error(candidate))
        threading.Thread(target=train).start()
        """
    assert float(python("-c", code).stdout) < 1e-5


@pytest.mark.device
@pytest.mark.parametrize("backend", ["cuda"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_check_inside_activation_checkpointing(backend, reentrant):
    layer = fastrnn.GRU(4, 6, backend=backend, device=DEVICE)
    x = torch.randn(5, 3, 4, device=DEVICE, requires_grad=True)
    checkpoint(lambda x: layer(x)[0], x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(layer(x)[0].sum(), x)[0])


@pytest.mark.emulated
def test_a_fault_planted_in_the_cuda_sources_is_found(monkeypatch):
    monkeypatch.setitem(choice._PREFERRED, "cpu", ("cuda", "cpu"))
    forgets = {"units.cuh": lambda text: text.replace("grad.h + saved.grad_out", "grad.h")}
    with emulator.reloaded(forgets), warnings_of_ours() as ours:
        assert_close(Problem("gru").solve("auto"), Problem("gru").solve(None))
    assert ours
    assert all("differ from the reference" in message for message in ours)


@pytest.mark.emulated
def test_a_relu_whose_gradient_passes_at_zero_is_found():
    """Its values are right, and the check takes its slopes from those."""
    (candidate,) = choice.candidates(job(CPU, "tf32", "rnn_relu"), "cuda/cublas")
    assert verify.fault(candidate) is None
    with emulator.reloaded({"numerics.cuh": lambda text: text.replace("x <= 0.0f", "x < 0.0f")}):
        assert "differ from the reference" in verify.fault(candidate)


@pytest.mark.emulated
@pytest.mark.parametrize(("inputs", "hidden", "bias"), [(5, 1, False), (1, 2, True)])
def test_a_tiny_layer_passes_its_check(inputs, hidden, bias):
    tiny = job(CPU, "tf32", "rnn_relu", 3, inputs, hidden)._replace(bias=bias)
    (candidate,) = choice.candidates(tiny, "cuda/row")
    assert verify.fault(candidate._replace(job=candidate.route.check_job(tiny))) is None


def test_a_relu_that_is_never_on_is_found(routes):
    def fault(stage, job, filled):
        for tensor in filled or ():
            if tensor is not None:
                tensor.zero_()

    routes[0].fault = fault
    with one_warning("differ from the reference by 1.0e+00"):
        Problem("rnn_relu").check("auto")


@pytest.mark.device
@pytest.mark.parametrize("backend", ["cuda"])
@pytest.mark.parametrize("cell", ALL_CELLS)
@pytest.mark.cells_in_turn
@pytest.mark.parametrize("precision", verify.TOLERANCES)
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(
    ("inputs", "hidden"), [(1, 1), (3, 2), (60, 64), pytest.param(17, 265, marks=pytest.mark.slow)]
)
def test_right_kernels_pass_with_room_to_spare(backend, cell, precision, steps, inputs, hidden):
    candidates = choice.candidates(job(DEVICE, precision, cell, steps, inputs, hidden), backend)
    errors = {candidate.name: verify.error(candidate) for candidate in candidates}
    assert errors
    assert all(error < verify.TOLERANCES[precision] / 2 for error in errors.values()), errors
