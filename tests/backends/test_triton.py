"""What the shared suite cannot show of the Triton backend: its plans and launches."""

import contextlib
from unittest import mock

import pytest

from fastrnn._backends.triton import plan
from fastrnn._backends.triton.kernels import gemm
from tests.oracle import CELLS, Problem, tf32

pytestmark = [pytest.mark.device, pytest.mark.parametrize("cell", CELLS)]


@contextlib.contextmanager
def recorded_launches():
    kind = type(gemm.project)  # compiled or interpreted
    launches, launcher = [], kind.__getitem__

    def record(kernel, grid):
        launches.append((kernel.fn.__name__, grid))
        return launcher(kernel, grid)

    with mock.patch.object(kind, "__getitem__", record):
        yield launches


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
        mock.patch.object(
            plan, "loop", lambda sizes, x, tf32, backward: loop(sizes, x, True, backward)
        ),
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
