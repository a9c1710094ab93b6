"""The C++ launcher, behind the mock driver."""

import concurrent.futures
import ctypes
import itertools
from unittest import mock

import pytest
import torch

import fastrnn
from fastrnn import _native
from fastrnn._backends.cuda import card, programs
from tests import emulator
from tests.backends.cuda.test_compiles import configurations
from tests.oracle import CELLS, Problem, tf32

pytestmark = pytest.mark.emulated
PUSH, POP, GEMM = "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cublasGemmEx"


def enqueued(problem, dtype=torch.float32):
    problem.solve("cuda", dtype)  # loads the kernels
    with emulator.recorded_calls() as calls:
        problem.solve("cuda", dtype)
    return [call for call in calls if call not in (PUSH, POP)]


def current_context():
    context = ctypes.c_void_p()
    emulator.driver().cuCtxGetCurrent(ctypes.byref(context))
    return context.value


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("steps", "done"), [(2, None), (5, 0.5)])
def test_one_launch_a_sequence_up_to_128(cell, dtype, steps, done):
    with tf32():
        calls = enqueued(Problem(cell, steps, hidden=128, done=done), dtype)
    assert calls == ["persistent_project", "persistent_forward", "persistent_backward", *[GEMM] * 3]


@pytest.mark.parametrize("cell", CELLS)
def test_the_biases_gradients_take_one_sum_that_does_not_grow_with_the_steps(cell):
    layer = getattr(fastrnn, cell.upper())(4, 6, backend="cuda")
    out, _ = layer(torch.randn(9, 5, 4))
    with torch.profiler.profile(record_shapes=True) as profile:
        out.backward(torch.ones_like(out))
    summed = [event.input_shapes[0] for event in profile.events() if event.name == "aten::sum"]
    assert summed == [[3, 2 * len(layer.bias_hh_l0)]]


def test_one_launch_a_step_up_to_256():
    calls = enqueued(Problem("lstm", 3, hidden=256))
    assert calls == [*["fused_forward"] * 3, *["fused_backward"] * 4, *[GEMM] * 3]


def test_cublas_makes_the_products_above_256():
    calls = enqueued(Problem("lstm", 2, hidden=257, frozen=("x", "h0", "c0")))
    forward = [GEMM, GEMM, "library_forward", GEMM, "library_forward"]
    assert calls == [*forward, "library_backward", GEMM, "library_backward", GEMM, GEMM]


@pytest.mark.parametrize("hidden", [6, 128, 300])
def test_a_rollout_step_is_one_launch(hidden):
    assert enqueued(Problem("lstm", 1, hidden=hidden, frozen=("",))) == ["fused_forward"]
    layer, state = fastrnn.LSTM(4, hidden, backend="cuda"), torch.zeros(2, 1, 3, hidden).unbind()
    with torch.no_grad(), torch.profiler.profile() as profile:
        layer(torch.empty(1, 3, 4), state)
    assert not {"aten::cat", "aten::copy_", "aten::fill_"} & {e.name for e in profile.events()}


@pytest.mark.parametrize("hidden", [6, 257])
def test_every_status_is_checked(hidden):
    problem = Problem("gru", 2, hidden=hidden)
    with emulator.reloaded(), emulator.recorded_calls() as calls:
        problem.solve("cuda")
    assert {"cuDeviceGet", "cuModuleLoadData", "cuFuncSetAttribute", PUSH, POP, GEMM} < set(calls)
    for index, call in enumerate(calls):
        name = call if call.startswith("cu") else "cuLaunchKernel"
        with (
            emulator.reloaded(),
            emulator.setting("calls_until_failure", index),
            pytest.raises(RuntimeError, match=f"{name} failed with"),
        ):
            problem.solve("cuda")
        assert current_context() is None


def test_a_thread_with_no_context_gets_one():
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(Problem("gru").check, "cuda").result()


def test_a_missing_library_is_named():
    with pytest.raises(RuntimeError, match=r"libabsent\.so"):
        _native.cuda_open(b"libabsent.so", b"")


def test_cublas_is_found_through_torch():
    assert ctypes.CDLL(str(card.LINKS_CUBLAS))[GEMM]


def test_the_mock_refuses_ptx():
    with pytest.raises(RuntimeError, match=r"cuModuleLoadData failed with \w+_PTX_VERSION"):
        _native.cuda_load(0, b".version 9.0\n.target sm_86", 0, 0, 4, 32)


def test_the_mock_refuses_a_call_with_no_context():
    invalid_context = 201
    assert emulator.driver().cuModuleLoadData(None, b"\x7fELF") == invalid_context


def test_the_mock_refuses_too_much_shared_memory():
    with (
        emulator.reloaded(),
        emulator.setting("shared_limit", 48 << 10),
        pytest.raises(
            RuntimeError, match="cuFuncSetAttribute failed with CUDA_ERROR_INVALID_VALUE"
        ),
    ):
        Problem("lstm").solve("cuda")


def test_the_mock_refuses_another_stream():
    with (
        mock.patch.object(emulator.EmulatedCard, "stream", return_value=0),
        pytest.raises(RuntimeError, match="cuLaunchKernel failed with CUDA_ERROR_INVALID_HANDLE"),
    ):
        Problem("lstm").solve("cuda")


@pytest.mark.slow
def test_every_configuration_fits_the_least_shared_memory():
    """The launcher asks for it as it loads, and the mock is a card with 99 KiB."""
    for cell, precision in itertools.product(CELLS, programs._PRECISIONS):
        for configuration in configurations(cell, precision):
            assert programs.load(emulator.CARD, configuration)
