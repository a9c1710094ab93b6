import contextlib
import os
import signal
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from fastrnn._ops import choice, preferences, verify
from fastrnn._rl import graphs
from tests import mock_gpu
from tests.oracle import ALL_CELLS, GPU

EMULATING = mock_gpu.RUNNING or not GPU  # where a case of a GPU's kernels costs far more

if not GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when the kernels are first imported
    from tests import interpreter

    interpreter.patch_the_language_once_a_launch()
# Never the user's own folder, whose saved routes would change what "auto" takes.
os.environ["FASTRNN_CACHE_DIR"] = str(Path(__file__).parents[1] / "build" / "cache")
# A background job or `nohup` ignores these signals, and the command would then ignore them too.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FASTRNN_EXAMPLES", 25)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def parameter(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


# Each pair of a cell and a precision costs the emulator a dozen compilations.
CELL_IN_16_BITS = {"float16": "lstm", "bfloat16": "gru"}


def take_cells_in_turn(items):
    """Leaves one cell to each case of a marked test, and makes the others slow."""
    for item in items:
        marker = item.get_closest_marker("cells_in_turn")
        cell, backend = parameter(item, "cell"), parameter(item, "backend")
        if not (marker and cell) or (marker.args and backend not in marker.args):
            continue
        case = item.name.replace(cell, "")  # by its name, so that a new case moves no other
        in_turn = ALL_CELLS[zlib.crc32(case.encode()) % len(ALL_CELLS)]
        if cell != CELL_IN_16_BITS.get(parameter(item, "precision"), in_turn):
            item.add_marker("slow")


def sort_by_device(item, backend):
    """Marks the cases that `make test` need not run both without a GPU and with one."""
    marks = {mark.name for mark in item.iter_markers()}
    if backend in ("cpu", "segments"):
        item.add_marker("cpu_code")
    elif backend in ("cuda", "triton") or marks & {"gpu", "emulated"} or "triton" in item.path.name:
        item.add_marker("gpu_code")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if EMULATING:
        take_cells_in_turn(items)
    for item in items:
        backend, cell = parameter(item, "backend"), parameter(item, "cell")
        if item.get_closest_marker("slow_for_gru") and cell not in (None, "lstm"):
            item.add_marker("slow")
        if item.get_closest_marker("device"):
            sort_by_device(item, str(backend).partition("/")[0])
        if not GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU, or `python -m tests.mock_gpu`"))
        elif GPU and item.get_closest_marker("emulated"):
            item.add_marker(
                pytest.mark.skip(reason="one driver to a process: set CUDA_VISIBLE_DEVICES=")
            )
        elif not GPU and backend == "cuda":
            item.add_marker("emulated")
        elif EMULATING and backend == "triton" and item.get_closest_marker("slow_if_interpreted"):
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def _repeatable():
    """Seeded, in true float32, on two threads. A test of anything else says so."""
    torch.manual_seed(0)
    torch.set_num_threads(2)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def _kernels(request, monkeypatch):
    """Kernels meet the oracle without their first-use check, which would only hide the details."""
    monkeypatch.setattr(choice, "_check_results", {})
    monkeypatch.setattr(choice, "_warned", set())
    choice.forget()
    if not request.node.get_closest_marker("first_use"):
        monkeypatch.setattr(verify, "fault", lambda candidate: None)
    if parameter(request.node, "backend") == "segments":  # the last resort has no public name
        monkeypatch.setattr(choice, "NAMES", (*choice.NAMES, "segments"))
        monkeypatch.setattr(choice, "choose", lambda *call: None)
    with contextlib.ExitStack() as stack:
        if request.node.get_closest_marker("emulated"):
            from tests import emulator

            stack.enter_context(emulator.installed())
        yield


@pytest.fixture(autouse=True)
def _no_checks_by_the_clock(request, monkeypatch):
    """Or the number of replays would depend on the machine's speed."""
    if "clock" not in request.fixturenames:
        monkeypatch.setattr(graphs, "_TIME_BETWEEN_CHECKS", 1e12)


@pytest.fixture
def saved_routes(tmp_path, monkeypatch):
    """A file for `fastrnn bench --save`, which no other test sees."""
    monkeypatch.setenv("FASTRNN_CACHE_DIR", str(tmp_path / "cache"))
    preferences.load.cache_clear()
    yield preferences.path()
    preferences.load.cache_clear()
