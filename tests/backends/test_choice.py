"""Which backend serves a call, and what happens when one cannot, or is wrong."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastrnn
from fastrnn._backends import autograd, choice, cpu, gpu, segments, verify
from fastrnn._backends import triton as triton_backend
from fastrnn._backends.contract import GATES, Job, Sizes
from fastrnn._backends.cuda import card, nvrtc
from tests import emulator
from tests.oracle import CELLS, GPU, Problem, assert_close
from tests.processes import python

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def job(device, precision="float32", cell="gru", steps=3, inputs=4, hidden=6):
    dtype = getattr(torch, precision, torch.float32)
    sizes = Sizes(steps, 19, inputs, hidden, GATES[cell])
    return Job(cell, False, sizes, device, dtype, precision, gradients=True, bias=True)


def chosen(device, precision="float32"):
    found = choice.choose("auto", job(device, precision))
    return found and found.candidate.backend


@contextlib.contextmanager
def warnings_of_ours():
    ours = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield ours
    ours += [str(w.message) for w in caught if str(w.message).startswith("fastrnn")]


@contextlib.contextmanager
def one_warning(message):
    with warnings_of_ours() as ours:
        yield
    assert len(ours) == 1
    assert message in ours[0]


@pytest.fixture
def served(monkeypatch):
    """Makes "auto" treat the CPU as a GPU. Lists the backends whose kernels serve a call."""
    monkeypatch.setitem(choice._PREFERRED, "cpu", choice._PREFERRED["cuda"])
    names, run = [], autograd.run

    def record(chosen, call):
        results = run(chosen, call)
        names.append(chosen.candidate.backend)
        return results

    monkeypatch.setattr(autograd, "run", record)
    return names


@pytest.mark.device
@pytest.mark.first_use
def test_auto_takes_kernels_where_they_exist():
    assert chosen(CPU) == "cpu"
    assert chosen(CPU, "float64") is None
    assert chosen(torch.device("mps")) is None
    assert not GPU or chosen(CUDA) == "cuda"


def test_unknown_name():
    with pytest.raises(ValueError, match=r"one of .*'triton'.*, found 'Triton'"):
        fastrnn.GRU(4, 6, backend="Triton")


@pytest.mark.parametrize(
    ("name", "dtype", "device", "reason"),
    [
        ("cpu", torch.float64, "cpu", "expected torch.float32, found torch.float64"),
        ("cpu", torch.float32, "meta", "expected tensors on the CPU, found them on meta"),
        ("triton", torch.float32, "meta", "expected tensors on a GPU"),
        ("triton", torch.float64, "cuda" if GPU else "cpu", "found torch.float64"),
        ("cuda", torch.float32, "cpu", "expected tensors on a GPU, found them on cpu"),
    ],
)
def test_a_named_backend_never_falls_back(name, dtype, device, reason):
    layer = fastrnn.GRU(4, 6, backend=name, dtype=dtype, device=device)
    with pytest.raises(RuntimeError, match=f"backend '{name}' cannot serve .*{reason}"):
        layer(torch.zeros(5, 3, 4, dtype=dtype, device=device))


@pytest.mark.parametrize(
    ("capability", "hip", "compiler", "expected", "reason"),
    [
        ((7, 5), None, None, None, "sm_80 or later, found sm_75"),
        ((9, 4), "6.2", None, None, "found ROCm"),
        ((8, 6), None, "NVRTC did not load", "triton", "NVRTC did not load"),
        ((99, 0), None, None, "triton", "cannot compile for sm_990"),
    ],
)
def test_what_a_machine_lacks_gives_the_next_backend(
    monkeypatch, capability, hip, compiler, expected, reason
):
    monkeypatch.setattr(gpu, "device_refusal", gpu.device_refusal.__wrapped__)
    monkeypatch.setattr(card, "find", card.find.__wrapped__)
    monkeypatch.setattr(gpu, "is_capturing", lambda device: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(choice, "_prepare", lambda candidate, job: None)
    if compiler:
        monkeypatch.setattr(nvrtc, "load", lambda: compiler)
    with one_warning(reason):
        assert chosen(CUDA) == chosen(CUDA) == expected


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("done", "calls"), [(None, 1), ("last", 1), ("first", 2), (1.0, 5)])
def test_the_last_resort_calls_torch_once_a_segment_for_all_layers(monkeypatch, cell, done, calls):
    monkeypatch.setattr(choice, "_PREFERRED", {})
    problem = Problem(cell, options={"num_layers": 3}, done=done)
    monkeypatch.setattr("tests.oracle.GPU", False)
    with mock.patch.object(segments.torch, cell, wraps=getattr(torch, cell)) as torchs:
        found = problem.solve("auto")
    assert torchs.call_count == calls
    assert_close(found, problem.solve(None))


FAULTS = {
    "differ from the reference": lambda text: text.replace("grad.h + saved.grad_out", "grad.h"),
    "not declared": lambda text: text.replace("leaving.h =", "typo ="),
}


@pytest.mark.emulated
@pytest.mark.first_use
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_in_cuda(served, fault):
    with emulator.reloaded({"units.cuh": FAULTS[fault]}):
        with one_warning(fault):
            Problem("gru").check("auto")
            Problem("gru", steps=4).check("auto")
        with pytest.raises(RuntimeError, match=f"(?s)backend 'cuda' cannot serve.*{fault}"):
            Problem("gru").solve("cuda")
    assert served == ["triton", "triton"]


@pytest.mark.emulated
@pytest.mark.first_use
@pytest.mark.parametrize("fault", ["differ from the reference", "OutOfResources"])
def test_a_planted_fault_in_triton(monkeypatch, served, fault):
    def forward(launcher, call, results, saved, real=triton_backend._Launcher.forward):
        if fault == "OutOfResources":
            raise type(fault, (Exception,), {})
        real(launcher, call, results, saved)
        results.h.mul_(1.001)

    monkeypatch.setitem(choice._PREFERRED, "cpu", ("triton",))
    monkeypatch.setattr(triton_backend._Launcher, "forward", forward)
    with one_warning(fault):
        Problem("gru").check("auto")
        Problem("gru").check("auto")
    with pytest.raises(RuntimeError, match=f"backend 'triton' cannot serve.*{fault}"):
        Problem("gru").solve("triton")
    assert not served


@pytest.mark.emulated
@pytest.mark.first_use
def test_a_launch_that_fails_after_its_check(served):
    Problem("gru").check("auto")
    with one_warning("cuLaunchKernel failed"), emulator.setting("calls_until_failure", 1):
        Problem("gru").check("auto")
    assert served == ["cuda", "triton"]


@pytest.mark.emulated
@pytest.mark.first_use
def test_running_out_of_memory_condemns_no_kernel(served):
    problem = Problem("gru", frozen=("",))
    failing = mock.patch.object(gpu, "new_slots", side_effect=torch.OutOfMemoryError)
    with failing, pytest.raises(torch.OutOfMemoryError):
        problem.solve("auto")
    problem.check("auto")
    assert served == ["cuda"]


@pytest.mark.emulated
@pytest.mark.first_use
@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu")]
)
def test_the_check_runs_once_in_any_mode_and_leaves_the_random_state_alone(served, mode):
    layer, x = fastrnn.GRU(4, 6), torch.randn(5, 3, 4)
    before = torch.get_rng_state()
    with mock.patch.object(verify, "error", wraps=verify.error) as error, mode():
        layer(x)
        checks = error.call_count
        layer(x[:2])
    assert 0 < checks == error.call_count
    assert served == ["cuda", "cuda"]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.device
@pytest.mark.first_use
@pytest.mark.parametrize("backend", ["cuda"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_check_inside_activation_checkpointing(backend, reentrant):
    layer = fastrnn.GRU(4, 6, backend=backend, device=CUDA if GPU else CPU)
    x = torch.randn(5, 3, 4, device=layer.weight_hh_l0.device, requires_grad=True)
    checkpoint(lambda x: layer(x)[0], x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(layer(x)[0].sum(), x)[0])


@pytest.mark.emulated
@pytest.mark.first_use
def test_no_route_is_checked_during_graph_capture(served):
    with mock.patch.object(gpu, "is_capturing", return_value=True):
        with pytest.warns(UserWarning, match="before graph capture"):
            Problem("gru").check("auto")
        assert not served
    Problem("gru").check("auto")
    with mock.patch.object(gpu, "is_capturing", return_value=True):
        Problem("gru").check("auto")
    assert served == ["cuda", "cuda"]


@pytest.mark.device
@pytest.mark.first_use
@pytest.mark.parametrize("backend", ["cuda"])
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("precision", verify.TOLERANCES)
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(("inputs", "hidden"), [(1, 1), (3, 2), (60, 64), (17, 265)])
def test_right_kernels_pass_with_room_to_spare(backend, cell, precision, steps, inputs, hidden):
    small = job(CUDA if GPU else CPU, precision, cell, steps, inputs, hidden)
    errors = [verify.error(candidate) for candidate in choice.candidates(small, backend)]
    assert errors
    assert all(error < verify.TOLERANCES[precision] / 2 for error in errors), errors


@pytest.mark.emulated
@pytest.mark.first_use
def test_one_check_serves_many_lengths_and_batches():
    layer = fastrnn.GRU(4, 6, backend="cuda").requires_grad_(False)
    with mock.patch.object(verify, "error", wraps=verify.error) as error:
        layer(torch.zeros(4, 17, 4)), layer(torch.zeros(9, 20, 4))
    assert error.call_count == 1


def test_a_check_in_a_thread_that_outlives_the_main_one():
    code = """if True:
        import threading, torch
        from fastrnn._backends import choice, verify
        from tests.backends.test_choice import CPU, job
        candidate, *_ = choice.candidates(job(CPU), "cpu")
        def train():
            threading.main_thread().join()
            print(verify.error(candidate))
        threading.Thread(target=train).start()
        """
    assert float(python("-c", code).stdout) < 1e-5


def test_tf32_follows_cudnns_flag():
    for allowed in (False, True):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            assert gpu.precision(CUDA, torch.float32) == ("tf32" if allowed else "float32")


def test_without_the_extension_auto_says_so_once():
    code = """if True:
        import sys, torch
        sys.modules["fastrnn._native"] = None
        import fastrnn
        layer, x = fastrnn.GRU(4, 6), torch.randn(5, 3, 4)
        for _ in range(2):
            torch.testing.assert_close(layer(x), torch.nn.GRU.forward(layer, x))
        """
    assert python("-Walways", "-c", code).stderr.count("the C++ extension did not load") == 1


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("backend", ["auto", "cpu"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits_on_the_cpu_take_the_kernels(monkeypatch, cell, backend, dtype):
    monkeypatch.setattr("tests.oracle.GPU", False)
    problem = Problem(cell, steps=20, done=0.05)
    with mock.patch.object(autograd, "run", wraps=autograd.run) as run:
        found = problem.solve(backend, dtype)
    assert run.call_args.args[0].candidate.backend == "cpu"
    assert_close(found, problem.solve(None, dtype), torch.finfo(dtype).eps / 2)  # one rounding


@pytest.mark.parametrize("proj_size", [0, 8])
def test_bfloat16_on_the_cpu_keeps_the_small_increments_of_c(proj_size):
    ours, theirs = (kind(4, 16, proj_size=proj_size) for kind in (fastrnn.LSTM, torch.nn.LSTM))
    ours.bias_ih_l0.data[:48] = torch.tensor([-5.0, 8, 1]).repeat_interleave(16)
    theirs.double().load_state_dict(ours.bfloat16().state_dict())
    x = torch.randn(600, 2, 4).bfloat16()
    (_, found), (_, expected) = ours(x)[1], theirs(x.double())[1]
    torch.testing.assert_close(found.double(), expected, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize("options", [{}, {"proj_size": 3}, {"proj_size": 3, "num_layers": 2}])
def test_autocast_on_the_cpu_computes_in_the_weights_dtype(options):
    layer, x = fastrnn.LSTM(4, 6, **options), torch.randn(5, 3, 4)
    with torch.autocast("cpu"):
        found = layer(x)
    torch.testing.assert_close(found, layer(x))


def test_a_gpu_call_is_cast_to_autocasts_dtype(monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda kind: kind == "cuda")
    call = mock.Mock(x=mock.Mock(is_cpu=False, is_cuda=True, dtype=torch.float32))
    assert fastrnn._backends.autocast_dtype(call) == torch.float16


def test_a_number_may_stand_for_bidirectional():
    layer, x = fastrnn.GRU(4, 6, bidirectional=1).double(), torch.randn(5, 3, 4).double()
    assert layer(x)[0].shape == (5, 3, 12)


def test_what_a_shape_has_decided_is_not_decided_again(monkeypatch):
    monkeypatch.setattr(choice, "_MOST_CHOICES", 4)
    layer = fastrnn.GRU(6, 6, num_layers=3).requires_grad_(False)
    with mock.patch.object(cpu, "routes", wraps=cpu.routes) as routes:
        layer(torch.zeros(5, 3, 6)), layer(torch.ones(5, 3, 6))
    assert routes.call_count == 1
    for rows in range(10):
        layer(torch.zeros(5, rows, 6))
        assert len(choice._choices) <= 4


@pytest.mark.parametrize("cell", CELLS)
def test_without_a_mask_the_last_resort_is_one_call_for_both_directions(monkeypatch, cell):
    monkeypatch.setattr("tests.oracle.GPU", False)
    problem = Problem(cell, options={"num_layers": 2, "bidirectional": True}, done=None)
    with mock.patch.object(torch, cell, wraps=getattr(torch, cell)) as torchs:
        found = problem.solve("auto", torch.float64)
    assert torchs.call_count == 1
    assert_close(found, problem.solve(None, torch.float64), 1e-12)


class CudnnRnn(torch.autograd.Function):
    """Has the name of cuDNN's node, and like it no second derivative."""

    @staticmethod
    def forward(ctx, x, h):
        return 2 * x, 2 * h

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad_out, grad_h):
        return 2 * grad_out, 2 * grad_h


@pytest.mark.device
def test_second_derivatives_through_cudnn_name_the_reference(monkeypatch):
    if not GPU:
        monkeypatch.setattr(torch, "gru", lambda x, h, *rest: CudnnRnn.apply(x, h))
    where = {"device": CUDA if GPU else CPU, "dtype": torch.float64}
    layer, x = fastrnn.GRU(4, 4, **where), torch.randn(5, 3, 4, **where, requires_grad=True)
    (slope,) = torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"no second derivatives.*backend='reference'"):
        slope.square().sum().backward()
