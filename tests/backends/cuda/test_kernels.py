"""What is particular to the CUDA kernels: packed weights, large sizes, and their barriers."""

import functools
import os
import re

import pytest
import torch

from fastrnn._backends.cuda import programs
from tests import emulator
from tests.oracle import CELLS, Problem, assert_close, tf32
from tests.processes import preloading, python

BARRIER = "__syncthreads();"
BARRIERS = [
    f"{name.rpartition('/')[2]}:{index}"
    for name, text in programs.sources().items()
    for index in range(text.count(BARRIER))
]


@pytest.mark.device
@pytest.mark.parametrize("backend", ["cuda"])
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("scale", [0.0, 1e-9, 1e7])
def test_packed_weights_keep_float32s_range(backend, cell, scale):
    """float16 holds neither 1e-9 nor 1e7. The state shrinks as the weights grow."""

    def call(layer, x, hx, *masks):
        with torch.no_grad():
            layer.weight_hh_l0.mul_(scale)
        shrunk = 1 / (scale or 1)
        out, state = layer(x, (hx[0] * shrunk, hx[1]) if cell == "lstm" else hx * shrunk)
        return out[:1], state

    problem = Problem(cell, 2, hidden=128, done=None, used=("out",))
    with tf32():
        found, expected = problem.solve(backend, call=call), problem.solve(None, call=call)
    names = ["out", "grad h0"]
    assert_close(*({name: result[name] for name in names} for result in (found, expected)), 2e-3)


@pytest.mark.slow
@pytest.mark.device
@pytest.mark.parametrize("backend", ["cuda"])
@pytest.mark.parametrize("steps", [1, 2])
def test_the_largest_hidden_size(backend, steps):
    Problem("gru", steps, 2, 3, 4096, done=None, frozen=("weight",)).check(backend)


@pytest.mark.emulated
@pytest.mark.parametrize("cell", CELLS)
def test_every_barrier_is_met(cell):
    """For the sanitizers: several warps, steps and stages on each route. It can lack a barrier."""
    file, _, index = os.environ.get("FASTRNN_WITHOUT_BARRIER", "").partition(":")

    def remove(text):
        start = [match.start() for match in re.finditer(re.escape(BARRIER), text)][int(index)]
        return text[:start] + text[start + len(BARRIER) :]

    with emulator.reloaded({file: remove} if file else None):
        for hidden in (32, 40, 257):
            Problem(cell, 3, 9, 130, hidden).check("cuda")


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
BARRIER_TEST = f"{__file__}::test_every_barrier_is_met"


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["thread", "address"])
def test_clean_under_a_sanitizer(sanitizer):
    suite = "tests/backends/test_oracle.py", "tests/backends/test_gpu.py", BARRIER_TEST
    python(*PYTEST, "-m", "emulated", *suite, **sanitized(sanitizer))


@pytest.mark.slow
@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_missing_barrier_is_caught_twice(barrier):
    mutant = {"FASTRNN_WITHOUT_BARRIER": barrier, "CUDA_VISIBLE_DEVICES": ""}
    assert "AssertionError" in python(*PYTEST, BARRIER_TEST, status=1, **mutant).stdout
    report = python(*PYTEST, BARRIER_TEST, status=66, **mutant | sanitized("thread")).stderr
    assert "ThreadSanitizer: data race" in report
