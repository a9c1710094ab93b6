"""What is particular to the CUDA kernels: large sizes, their barriers and their meetings."""

import functools
import os
import re

import pytest

from fastrnn._kernels.cuda import programs
from fastrnn._kernels.cuda.routes import ROUTES
from tests import emulator
from tests.oracle import CELLS, Problem, assert_close
from tests.processes import preloading, python
from tests.rounding import assert_error_of_rounded_operands
from tests.scans import draw_scan, scan_both_ways

BARRIER = "__syncthreads();"
BARRIERS = [
    f"{name.rpartition('/')[2]}:{index}"
    for name, text in programs.sources().items()
    for index in range(text.count(BARRIER))
]
# A file, some text in it, and what takes its place.
WITHOUT_A_MEETING = {
    "forward": ("team_forward.cu", "if (step > first) meetings.wait(step);", ""),
    "backward": (
        "team_backward.cu",
        "if (boundary < first) meetings.wait(p.steps - boundary);",
        "",
    ),
    "one short": ("team.cuh", "count * p_.team_size) < 0", "count * p_.team_size) < -1"),
}
WEAKER_MEETINGS = {
    "no release": ("ptx.cuh", "__ATOMIC_RELEASE", "__ATOMIC_RELAXED"),
    "no acquire": ("ptx.cuh", "__ATOMIC_ACQUIRE", "__ATOMIC_RELAXED"),
}


@pytest.mark.slow
@pytest.mark.device
@pytest.mark.parametrize("backend", ["cuda"])
@pytest.mark.parametrize("steps", [1, 2])
def test_the_largest_hidden_size(backend, steps):
    Problem("gru", steps, 2, 3, 4096, done=None, frozen=("weight",)).check(backend)


@pytest.mark.emulated
@pytest.mark.parametrize("cell", [*CELLS, "rnn_relu"])
def test_every_barrier_is_met(cell):
    """For the sanitizers: several warps, steps and tiles on each route. It can lack a barrier."""
    file, _, index = os.environ.get("FASTRNN_WITHOUT_BARRIER", "").partition(":")

    def remove(text):
        start = [match.start() for match in re.finditer(re.escape(BARRIER), text)][int(index)]
        return text[:start] + text[start + len(BARRIER) :]

    with emulator.reloaded({file: remove} if file else None):
        for route in ROUTES:
            rows, hidden = (67, 39) if route.name == "team" else (9, 23)
            Problem(cell, 3, rows, 5, hidden + 16 * (route.name == "row")).check(
                f"cuda/{route.name}"
            )
        assert_error_of_rounded_operands(Problem(cell, 3, 3, 4, 127), "cuda/resident", "tf32")
        assert_close(*scan_both_ways("cuda", draw_scan(70, 1, 2, fixed=True), []))


def meet(mutant=None):
    """Runs a team of five, whose kernels may be a mutant's."""
    file, text, other = (WITHOUT_A_MEETING | WEAKER_MEETINGS).get(mutant, [None] * 3)
    with emulator.reloaded(file and {file: lambda source: source.replace(text, other)}):
        Problem("lstm", 3, 3, 4, 129).check("cuda/team")


@pytest.mark.emulated
def test_a_team_meets():
    """For the sanitizers."""
    meet(os.environ.get("FASTRNN_MUTANT"))


@pytest.mark.emulated
@pytest.mark.parametrize(
    "mutant",
    ["forward", *(pytest.param(m, marks=pytest.mark.slow) for m in ("backward", "one short"))],
)
def test_a_missing_meeting_gives_wrong_values(mutant):
    with pytest.raises(AssertionError, match="nan"):
        meet(mutant)


@functools.cache
def sanitized(sanitizer):
    """The environment of a process that runs the kernels under a sanitizer."""
    return {
        "FASTRNN_SANITIZER": sanitizer,
        "LD_PRELOAD": preloading(f"lib{sanitizer[0]}san.so"),
        "CUDA_VISIBLE_DEVICES": "",
        "ASAN_OPTIONS": "detect_leaks=0:exitcode=66",
        # Only the kernels are instrumented, so only their accesses mean anything.
        "TSAN_OPTIONS": "halt_on_error=1:exitcode=66:ignore_noninstrumented_modules=1:"
        "ignore_interceptors_accesses=1:detect_deadlocks=0:report_mutex_bugs=0",
    }


PYTEST = "-m", "pytest", "-qx", "--capture=sys", "-p", "no:cacheprovider"
ROUTES_TESTS = "tests/backends/cuda/test_routes.py"
BARRIER_TEST = f"{__file__}::test_every_barrier_is_met"
MEETING_TEST = f"{__file__}::test_a_team_meets"


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["thread", "address"])
def test_clean_under_a_sanitizer(sanitizer):
    suite = (
        "tests/backends/test_oracle.py",
        "tests/backends/test_gpu.py",
        "tests/backends/test_scan.py",
        ROUTES_TESTS,
        BARRIER_TEST,
        MEETING_TEST,
    )
    python(*PYTEST, "-m", "emulated", *suite, **sanitized(sanitizer))


@pytest.mark.slow
@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_missing_barrier_is_caught_twice(barrier):
    mutant = {"FASTRNN_WITHOUT_BARRIER": barrier, "CUDA_VISIBLE_DEVICES": ""}
    assert "AssertionError" in python(*PYTEST, BARRIER_TEST, status=1, **mutant).stdout
    report = python(*PYTEST, BARRIER_TEST, status=66, **mutant | sanitized("thread")).stderr
    assert "ThreadSanitizer: data race" in report


@pytest.mark.slow
@pytest.mark.parametrize("mutant", WITHOUT_A_MEETING | WEAKER_MEETINGS)
def test_a_missing_or_weaker_meeting_is_a_race(mutant):
    report = python(*PYTEST, MEETING_TEST, status=66, FASTRNN_MUTANT=mutant, **sanitized("thread"))
    assert "ThreadSanitizer: data race" in report.stderr
