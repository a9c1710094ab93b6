"""What the shared suite cannot show of the Triton backend: precisions, plans and launches."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastrnn
from fastrnn._backends import ops, reference
from fastrnn._backends.triton import plan
from fastrnn._backends.triton.kernels import gemm
from tests.oracle import CELLS, GPU, Problem, assert_close, device_of, relative_error

pytestmark = [pytest.mark.device, pytest.mark.parametrize("cell", CELLS)]
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
DEVICE = device_of("triton")


def to_tf32(x):
    mantissa, exponent = torch.frexp(x)
    return torch.ldexp((mantissa * 2**11).round(), exponent - 11)


class Rounded(torch.autograd.Function):
    """Rounds a value on the way forward with one function, and its gradient with another."""

    @staticmethod
    def forward(ctx, x, value, gradient):
        ctx.gradient = gradient
        return value(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.gradient(grad), None, None


def reference_with_rounded_operands(narrow):
    def linear(x, weight, bias=None):
        operands = (Rounded.apply(operand, narrow, torch.clone) for operand in (x, weight))
        return Rounded.apply(nn.functional.linear(*operands, bias), torch.clone, narrow)

    return mock.patch.object(reference, "linear", linear)


def tf32(on=True):
    """The interpreter has no tensor cores, but rounds operands and follows their plan."""
    if GPU:
        return torch.backends.cudnn.flags(enabled=True, allow_tf32=on)
    return mock.patch.object(plan, "uses_tf32", return_value=on)


@contextlib.contextmanager
def recorded_launches():
    kind = type(gemm.project)  # compiled or interpreted
    launches, launcher = [], kind.__getitem__

    def record(kernel, grid):
        launches.append((kernel.fn.__name__, grid))
        return launcher(kernel, grid)

    with mock.patch.object(kind, "__getitem__", record):
        yield launches


# (rows, H, whether the card has more than 99 KiB): one for each plan on tensor cores.
PLANS = [(19, 20, False), (3, 60, False), (3, 100, True), (3, 100, False)]
PLANS += [(3, 260, False), (33, 264, False)]


@pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16"])
@pytest.mark.parametrize(("rows", "hidden", "large"), PLANS)
def test_error_is_that_of_rounded_operands(cell, precision, rows, hidden, large):
    if large and GPU and not plan.has_large_shared_memory(torch.empty(0, device=DEVICE)):
        pytest.skip("needs an A100 or an H100")
    dtype = getattr(torch, precision, torch.float32)
    problem = Problem(cell, 3 if hidden < 256 else 2, rows, 17, hidden, reset=0.1)
    exact = problem.solve(None, dtype)
    narrow = to_tf32 if precision == "tf32" else lambda x: x.to(dtype).to(x.dtype)
    with reference_with_rounded_operands(narrow):
        alike = problem.solve("reference", dtype)
    with (
        mock.patch.object(plan, "has_large_shared_memory", return_value=large),
        tf32(precision == "tf32"),
    ):
        found = problem.solve("triton", dtype)
    for name, expected in exact.items():
        allowed = 3 * relative_error(alike[name], expected)
        assert relative_error(found[name], expected) <= allowed, name


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"done": "first", "reset": "first"},
        {"done": "last", "reset": "last"},
        {"done": 1.0},
        {"steps": 1, "done": None},
        {"rows": 35, "hidden": 32, "strided": True, "options": {"batch_first": True}},
        {"used": ("h",), "frozen": ("h0", "c0"), "options": {"bias": False}},
    ],
    ids=str,
)
def test_resident_loops_in_true_float32(cell, changes):
    """The plan keeps them for tensor cores, whose rounding would hide a small fault."""
    loop = plan.loop
    with (
        mock.patch.object(plan, "loop", lambda sizes, x, tf32: loop(sizes, x, True)),
        recorded_launches() as launches,
    ):
        Problem(cell, **changes).check("triton")
    assert {"resident_forward", "resident_backward"} <= {name for name, _ in launches}


@pytest.mark.parametrize("precision", ["float32", "tf32"])
@pytest.mark.parametrize("hidden", [20, 128])
def test_one_launch_each_way_whatever_the_mask(cell, precision, hidden):
    seen = []
    for steps, done in ((2, None), (2, 1.0), (3, 0.5)):
        with tf32(precision == "tf32"), recorded_launches() as launches:
            Problem(cell, steps, hidden=hidden, done=done).solve("triton")
        seen.append(launches)
    assert seen[0] == seen[1] == seen[2]
    loops = [name.split("_")[1] for name, _ in seen[0] if name.endswith(("forward", "backward"))]
    assert loops == ["forward", "backward"]


class NoHostRead(TorchDispatchMode):
    """Looks inside our ops, whose own code is otherwise hidden from a mode."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (ops.forward, ops.backward):
            with self:
                return (ops._forward if op is ops.forward else ops._backward)(True, *args)
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
        self.seen.add(op)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("hidden", [6, 257])
def test_no_host_read(cell, hidden):
    layer = getattr(fastrnn, cell.upper())(4, hidden, backend="triton", device=DEVICE)
    x = torch.randn(2, 3, 4, device=DEVICE, requires_grad=True)
    with NoHostRead() as mode:
        layer(x, done=x[..., 0] > 0, reset=x[..., 1] > 1)[0].sum().backward()
    assert torch.ops.aten.sum.IntList_out in mode.seen  # the last line of backward


def test_tf32_follows_cudnns_flag(cell):
    on_gpu = mock.Mock(is_cuda=True, dtype=torch.float32)
    for allowed in (False, True):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            assert plan.uses_tf32(on_gpu) == allowed


@needs_gpu
@pytest.mark.parametrize("hidden", [64, 128, 320])
def test_repeats_bit_for_bit_with_more_blocks_than_multiprocessors(cell, hidden):
    layer = getattr(fastrnn, cell.upper())(17, hidden, backend="triton", device=DEVICE)
    x = torch.randn(8, 8192, 17, device=DEVICE, requires_grad=True)

    def run():
        out, _ = layer(x, done=x[..., 0] > 1)
        return out, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])

    with tf32():
        first = run()
        assert all(all(map(torch.equal, run(), first)) for _ in range(100))


@needs_gpu
@pytest.mark.parametrize("hidden", [64, 320])
def test_a_graph_replays_with_another_mask(cell, hidden):
    layer = getattr(fastrnn, cell.upper())(17, hidden, backend="triton", device=DEVICE)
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
