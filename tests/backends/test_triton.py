"""What the shared suite cannot show of the Triton backend: its routes and launches."""

import contextlib
from unittest import mock

import pytest
import torch

import fastrnn
from fastrnn._kernels.contract import Job, Sizes
from fastrnn._kernels.triton import packing, plan, routes
from fastrnn._kernels.triton.kernels import gemm
from fastrnn._ops import choice, verify
from tests.backends.programs import triton_programs
from tests.oracle import ALL_CELLS, Problem, as_hx, build, device_of, parts, tf32
from tests.rounding import assert_error_of_rounded_operands

pytestmark = [pytest.mark.device, pytest.mark.parametrize("cell", ALL_CELLS)]


@contextlib.contextmanager
def recorded_launches():
    kind = type(gemm.project)  # compiled or interpreted
    launches, launcher = [], kind.__getitem__

    def record(kernel, grid):
        launches.append((kernel.fn.__name__, grid))
        return launcher(kernel, grid)

    with mock.patch.object(kind, "__getitem__", record):
        yield launches


@pytest.mark.cells_in_turn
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
    """The route keeps them for tensor cores, whose rounding would hide a small fault."""
    with (
        mock.patch.object(routes.Resident, "serves", return_value=True),
        recorded_launches() as launches,
    ):
        Problem(cell, **changes).check("triton/resident")
    assert {"resident_forward", "resident_backward"} <= {name for name, _ in launches}


@pytest.mark.cells_in_turn
@pytest.mark.parametrize("precision", ["float32", "tf32"])
@pytest.mark.parametrize("hidden", [20, pytest.param(128, marks=pytest.mark.slow)])
def test_one_launch_each_way_whatever_the_mask(cell, precision, hidden):
    seen = []
    for steps, done in ((2, None), (2, 1.0), (3, 0.5)):
        with tf32(precision == "tf32"), recorded_launches() as launches:
            Problem(cell, steps, hidden=hidden, done=done).solve("triton")
        seen.append(launches)
    assert seen[0] == seen[1] == seen[2]
    ways = [name.split("_")[1] for name, _ in seen[0] if name.endswith(("forward", "backward"))]
    assert ways == ["forward", "backward"]


def off_alignment(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor.detach())


@pytest.mark.parametrize("route", ["resident", "streamed", "stepwise"])
@pytest.mark.parametrize("change", ["unaligned", "one bias"])
def test_a_call_runs_only_programs_that_its_first_use_has_checked(monkeypatch, cell, route, change):
    """cuDNN's flat buffer leaves the weights of a GRU(17, 50) unaligned, for one."""
    device, checks = device_of("triton"), []
    place = off_alignment if change == "unaligned" else torch.clone
    monkeypatch.setattr(verify, "fault", checks.append)
    layer = build(fastrnn, cell, 17, 50, backend=f"triton/{route}", device=device)
    for weight in layer.parameters():
        weight.data = place(weight.data)
    if change == "one bias":  # as the functions allow
        layer.bias_ih_l0 = None
    x, done = place(torch.zeros(5, 3, 17, device=device)), torch.zeros(5, 3, device=device)
    hx = as_hx([place(torch.zeros(1, 3, 50, device=device)) for _ in layer.state_sizes])
    moved = torch.autograd.graph.saved_tensors_hooks(place, lambda tensor: tensor)
    with tf32(), triton_programs() as used, moved:
        out, final = layer(x.requires_grad_(), hx, place(done.bool()))
        results = [out, *parts(final)]
        torch.autograd.backward(results, [place(result) for result in results])
    with triton_programs() as checked:
        verify.error(checks[0])
    assert len(used) >= 7
    assert used == checked


@pytest.fixture
def _new_arrays_hold_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_new_arrays_hold_nan")
@pytest.mark.parametrize("route", ["resident", "streamed", "stepwise"])
@pytest.mark.parametrize("saves_weights", [False, True])
def test_each_route_reads_only_what_was_packed(cell, route, saves_weights):
    problem = Problem(cell, 3, 5, 7, 37, reset=0.2, options={"batch_first": saves_weights})
    with mock.patch.object(packing, "is_saved", return_value=saves_weights):
        assert_error_of_rounded_operands(problem, f"triton/{route}", "tf32")


@pytest.mark.parametrize(
    ("precision", "steps", "rows", "hidden", "expected"),
    [
        ("tf32", 9, 64, 64, "resident"),
        ("tf32", 9, 64, 256, "streamed"),
        ("tf32", 1, 64, 256, "stepwise"),
        ("tf32", 9, 64, 257, "stepwise"),
        ("float32", 9, 64, 128, "streamed"),
        ("float32", 9, 64, 256, "stepwise"),
        ("float32", 9, 2048, 256, "streamed"),
    ],
)
def test_the_preferred_route(cell, precision, steps, rows, hidden, expected):
    sizes, device = Sizes.of(cell, steps, rows, 8, hidden), torch.device(device_of("triton"))
    job = Job(cell, False, sizes, device, torch.float32, precision, True, True)
    with mock.patch.object(plan, "multiprocessors", return_value=128):
        assert next(choice.candidates(job, "triton")).route.name == expected
