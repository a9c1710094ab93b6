"""The C++ launcher, behind the mock driver."""

import concurrent.futures
import ctypes
import re
from unittest import mock

import pytest
import torch

import fastrnn
from fastrnn import _native
from fastrnn._kernels.cuda import card
from tests import emulator
from tests.oracle import Problem, assert_close, tf32

pytestmark = pytest.mark.emulated
PUSH, POP, GEMM = "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cublasGemmEx"
GRADIENTS = [GEMM, GEMM, GEMM, "finish_gradients"]


def enqueued(problem, dtype=torch.float32, backend="cuda"):
    problem.solve(backend, dtype)  # loads the kernels
    with emulator.recorded_calls() as calls:
        problem.solve(backend, dtype)
    return [call for call in calls if call not in (PUSH, POP)]


def current_context():
    context = ctypes.c_void_p()
    emulator.driver().cuCtxGetCurrent(ctypes.byref(context))
    return context.value


@pytest.mark.parametrize("route", ["row", "resident"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("steps", "done"), [(2, None), (5, 0.5)])
def test_one_launch_a_sequence_up_to_128(route, dtype, steps, done):
    with tf32():
        calls = enqueued(Problem("gru", steps, hidden=128, done=done), dtype, f"cuda/{route}")
    loops = [f"{route}_forward", f"{route}_backward"]
    assert calls == ["pack", "project", *loops, *GRADIENTS]


def test_one_launch_a_sequence_above_128():
    calls = enqueued(Problem("lstm", 3, hidden=129))
    assert calls == ["pack", "team_forward", "clear_counters", "team_backward", *GRADIENTS]


def test_a_launch_a_step_on_a_card_too_small_for_the_team():
    with emulator.card_of(multiprocessors=4):
        calls = enqueued(Problem("lstm", 3, hidden=129))
    assert calls == ["pack", *["team_forward"] * 3, *["team_backward"] * 4, *GRADIENTS]


@pytest.mark.parametrize("route", ["team", "cublas"])
def test_one_product_gives_both_weights_gradients_of_many_positions(route):
    problem = Problem("lstm", 9, 40, hidden=129, options={"batch_first": True}, frozen=("x",))
    assert enqueued(problem, backend=f"cuda/{route}")[-3:] == [f"{route}_backward", *GRADIENTS[2:]]
    problem.check(f"cuda/{route}")


@pytest.mark.parametrize(("cell", "products"), [("lstm", [GEMM]), ("gru", [GEMM, GEMM])])
def test_cublas_makes_its_routes_products(cell, products):
    calls = enqueued(Problem(cell, 2, frozen=("x", "h0", "c0")), backend="cuda/cublas")
    forward = ["pack", *[*products, "cublas_forward"] * 2]
    assert calls == [*forward, "cublas_backward", GEMM, "cublas_backward", *GRADIENTS[1:]]


@pytest.mark.parametrize("hidden", [6, 128, 256])
def test_a_rollout_step_is_one_launch_whatever_the_masks(hidden):
    problem = Problem("lstm", 1, hidden=hidden, reset=0.3, frozen=("",))
    assert enqueued(problem) == ["team_forward"]
    layer, state = fastrnn.LSTM(4, hidden, backend="cuda"), torch.zeros(2, 1, 3, hidden).unbind()
    mask = torch.ones(1, 3, dtype=torch.bool)
    with torch.no_grad(), torch.profiler.profile() as profile:
        layer(torch.empty(1, 3, 4), state, mask, mask)
    assert not {"aten::cat", "aten::copy_", "aten::fill_"} & {e.name for e in profile.events()}


def test_saved_tensors_may_come_back_unaligned():
    def moved(tensor):
        return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    with torch.autograd.graph.saved_tensors_hooks(moved, lambda tensor: tensor):
        found = Problem("lstm").solve("cuda")
    assert_close(found, Problem("lstm").solve(None))


@pytest.mark.parametrize(("route", "hidden"), [("row", 128), ("team", 6), ("cublas", 6)])
def test_every_status_is_checked(route, hidden):
    problem, backend = Problem("lstm", 2, 1, hidden=hidden), f"cuda/{route}"
    with emulator.reloaded(), emulator.recorded_calls() as calls:
        problem.solve(backend)
    assert {"cuDeviceGet", "cuModuleLoadData", PUSH, POP, GEMM} < set(calls)
    assert ("cuFuncSetAttribute" in calls) == (route == "row")
    for index, call in enumerate(calls):
        name = call if call == GEMM or re.match("cu[A-Z]", call) else r"cuLaunch\w*Kernel"
        with (
            emulator.reloaded(),
            emulator.setting("calls_until_failure", index),
            pytest.raises(RuntimeError, match=f"{name} failed with"),
        ):
            problem.solve(backend)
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
        _native.cuda_load(_native.cuda_context(0), b".version 9.0\n.target sm_86")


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
        Problem("lstm", hidden=128).solve("cuda/row")


def test_the_mock_refuses_another_stream():
    with (
        mock.patch.object(emulator.EmulatedCard, "stream", return_value=0),
        pytest.raises(RuntimeError, match="cuLaunchKernel failed with CUDA_ERROR_INVALID_HANDLE"),
    ):
        Problem("lstm").solve("cuda")
