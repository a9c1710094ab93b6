"""What holds of both GPU backends beyond the shared suite: precisions, streams and graphs."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastrnn
from fastrnn._kernels import gpu
from fastrnn._kernels.triton import plan
from fastrnn._ops import choice, ops
from tests import mock_gpu
from tests.backends.stand_ins import job
from tests.oracle import ALL_CELLS, GPU, Problem, assert_close, build, relative_error, tf32
from tests.processes import python
from tests.rounding import assert_error_of_rounded_operands

pytestmark = [
    pytest.mark.device,
    pytest.mark.cells_in_turn,
    pytest.mark.parametrize("backend", ["triton", "cuda"]),
    pytest.mark.parametrize("cell", ALL_CELLS),
]
each_precision = pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16"])
needs_gpu = pytest.mark.gpu
WIDE = [pytest.param(hidden, marks=pytest.mark.slow_if_interpreted) for hidden in (256, 320)]
DEVICE = "cuda" if GPU else "cpu"


# Between them, each plan on tensor cores. "large" is a card with more than 99 KiB of shared memory.
@each_precision
@pytest.mark.parametrize(
    ("rows", "hidden", "large"),
    [
        (19, 20, False),
        (3, 60, False),
        (9, 96, False),
        (3, 100, True),
        (3, 128, False),
        pytest.param(67, 136, False, marks=pytest.mark.slow_if_interpreted),
        pytest.param(3, 260, False, marks=pytest.mark.slow_if_interpreted),
        pytest.param(33, 264, False, marks=pytest.mark.slow_if_interpreted),
    ],
)
def test_error_is_that_of_rounded_operands(cell, backend, precision, rows, hidden, large):
    if (
        large
        and GPU
        and backend == "triton"
        and not plan.has_large_shared_memory(torch.device(DEVICE))
    ):
        pytest.skip("needs an A100 or an H100")
    problem = Problem(cell, 3 if hidden < 256 else 2, rows, 17, hidden, reset=0.1)
    with mock.patch.object(plan, "has_large_shared_memory", return_value=large):
        assert_error_of_rounded_operands(problem, backend, precision)


@each_precision
@pytest.mark.parametrize(
    "hidden", [64, 128, pytest.param(264, marks=pytest.mark.slow_if_interpreted)]
)
def test_rollout_steps_round_like_a_training_pass(cell, backend, precision, hidden):
    """They differ by the order of sums, which now and then tips a rounding."""
    dtype = getattr(torch, precision, torch.float32)
    options = {"backend": backend, "device": DEVICE, "dtype": dtype}
    layer = build(fastrnn, cell, 17, hidden, **options)
    x = torch.randn(2, 8, 17, device=DEVICE, dtype=dtype)
    with tf32():
        _, state = layer(torch.randn_like(x))
        trained, _ = layer(x, state)
        with torch.no_grad():
            first, state = layer(x[:1], state)
            second, _ = layer(x[1:], state)
    step = 2**-11 if precision == "tf32" else torch.finfo(dtype).eps / 2
    assert relative_error(first, trained[:1]) < step / 8
    # In 16 bits, the state that the caller holds between steps has been rounded.
    assert relative_error(second, trained[1:]) < (step / 8 if precision == "tf32" else 2 * step)


class NoHostRead(TorchDispatchMode):
    """Looks inside our ops, whose own code is otherwise hidden from a mode."""

    def __init__(self):
        super().__init__()
        self.inside, self.seen = None, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (ops.forward, ops.backward):
            self.inside = op
            with self:
                returned = (ops._forward if op is ops.forward else ops._backward)(True, *args)
            self.inside = None
            return returned
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
        self.seen.add(self.inside)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("hidden", [6, 70, 257])
def test_no_host_read(cell, backend, hidden):
    layer = build(fastrnn, cell, 4, hidden, backend=backend, device=DEVICE)
    x = torch.randn(2, 3, 4, device=DEVICE, requires_grad=True)
    with NoHostRead() as mode:
        layer(x, done=x[..., 0] > 0, reset=x[..., 1] > 1)[0].sum().backward()
    assert mode.seen == {None, ops.forward, ops.backward}  # it saw into both, and around them


def test_a_thread_that_only_runs_our_backward_is_given_a_context(cell, backend):
    layer = build(fastrnn, cell, 4, 6, backend=backend, device=DEVICE)
    out, _ = layer(torch.randn(2, 3, 4, device=DEVICE))
    with mock.patch.object(gpu, "ensure_context", wraps=gpu.ensure_context) as ensure:
        out.backward(torch.ones_like(out))
    ensure.assert_called_once()


@needs_gpu
def test_backward_may_be_the_first_work_of_autograds_thread(cell, backend):
    code = f"""if True:
        import warnings, torch, fastrnn
        from tests.oracle import build
        warnings.filterwarnings("error", ".*no current CUDA context")
        layer = build(fastrnn, "{cell}", 4, 6, backend="{backend}", device="cuda")
        out, _ = layer(torch.randn(2, 3, 4, device="cuda"))
        out.backward(torch.ones_like(out))
        print(bool(layer.weight_hh_l0.grad.any()))
        """
    assert python("-c", code).stdout.strip() == "True"


@needs_gpu
@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize("hidden", [64, 128, *WIDE])
def test_repeats_bit_for_bit_with_more_blocks_than_multiprocessors(cell, backend, hidden):
    layer = build(fastrnn, cell, 17, hidden, device=DEVICE)
    steps, rows, repeats = (2, 9, 1) if mock_gpu.RUNNING else (8, 8192, 100)  # it has no races
    x = torch.randn(steps, rows, 17, device=DEVICE, requires_grad=True)

    def run():
        out, _ = layer(x, done=x[..., 0] > 1)
        return out, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])

    with tf32():
        for candidate in choice.candidates(job(x.device, "tf32", cell, 8, 17, hidden), backend):
            layer.backend = candidate.name
            first = run()
            assert all(all(map(torch.equal, run(), first)) for _ in range(repeats)), candidate.name


@needs_gpu
@pytest.mark.parametrize("hidden", [64, *WIDE])
def test_a_graph_replays_with_another_mask(cell, backend, hidden):
    layer = build(fastrnn, cell, 17, hidden, backend=backend, device=DEVICE)
    x, done = torch.randn(5, 40, 17, device=DEVICE), torch.zeros(5, 40, device=DEVICE)

    def run():
        out, _ = layer(x, done=done)
        (grad,) = torch.autograd.grad(out.square().sum(), layer.weight_hh_l0)
        return {"out": out.detach(), "grad": grad}

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with tf32():
        with torch.cuda.stream(side):
            run()
        with torch.cuda.graph(graph, stream=side):
            replayed = run()
        done.bernoulli_(0.3)
        graph.replay()
        assert_close(replayed, run(), tolerance=0)


@needs_gpu
@pytest.mark.parametrize("hidden", [64, *WIDE])
def test_runs_on_the_current_stream(cell, backend, hidden):
    layer = build(fastrnn, cell, 17, hidden, backend=backend, device=DEVICE)
    x = torch.randn(5, 40, 17, device=DEVICE)

    def run(x):
        out, _ = layer(x)
        return {"out": out.detach(), "grad": torch.autograd.grad(out.sum(), layer.weight_hh_l0)[0]}

    with tf32():
        expected, late = run(x), torch.full_like(x, torch.nan)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # cycles: a kernel on another stream would read NaN
            found = run(late.copy_(x))
        torch.cuda.synchronize()
    assert_close(found, expected, tolerance=0)
