"""Which backend serves a call, and what happens when one cannot."""

import concurrent.futures
from unittest import mock

import pytest
import torch
import triton

import fastrnn
from fastrnn._kernels import cpu, gpu, segments
from fastrnn._kernels import triton as triton_backend
from fastrnn._kernels.cuda import card, nvrtc
from fastrnn._kernels.triton import toolchain
from fastrnn._ops import autograd, choice
from tests import mock_gpu
from tests.backends.stand_ins import StandIn, job, one_warning, warnings_of_ours
from tests.oracle import CELLS, GPU, Problem, assert_close
from tests.processes import python

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def chosen(device, precision="float32"):
    found = choice.choose("auto", job(device, precision))
    return found and found.candidate.backend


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
        ("cpu", torch.float64, "cpu", "or torch.bfloat16, found torch.float64"),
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


@pytest.fixture
def machine(monkeypatch):
    """Pretends to a card, with a Triton that starts. Nothing is compiled for it."""

    def pretend(capability, hip=None, triton_version="3.3.1"):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(triton, "__version__", triton_version)

    for module, name in ((gpu, "device_refusal"), (card, "find"), (toolchain, "refusal")):
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    monkeypatch.setattr(choice, "load", choice.load.__wrapped__)
    monkeypatch.setattr(toolchain, "_start", lambda: None)
    monkeypatch.setattr(gpu, "is_capturing", lambda device: False)
    monkeypatch.setattr(choice, "_prepare", lambda candidate, job: None)
    monkeypatch.setattr(triton_backend, "routes_for", lambda job: [StandIn("only")])
    return pretend


@pytest.fixture
def _no_extension(monkeypatch):
    def import_module(name):
        if not name.endswith("triton"):
            raise ImportError("No module named 'fastrnn._native'")
        return triton_backend

    monkeypatch.setattr(choice, "importlib", mock.Mock(import_module=import_module))


@pytest.mark.parametrize(
    ("capability", "hip", "compiler", "expected", "reason"),
    [
        ((7, 0), None, None, None, "sm_75 or later, found sm_70"),
        ((9, 4), "6.2", None, None, "found ROCm"),
        ((8, 6), None, "NVRTC did not load", "triton", "NVRTC did not load"),
        ((99, 0), None, None, "triton", "cannot compile for sm_990"),
    ],
)
def test_what_a_machine_lacks_gives_the_next_backend(
    monkeypatch, machine, capability, hip, compiler, expected, reason
):
    machine(capability, hip)
    if compiler:
        monkeypatch.setattr(nvrtc, "load", lambda: compiler)
    with one_warning(reason):
        assert chosen(CUDA) == chosen(CUDA) == expected


@pytest.mark.parametrize(
    ("capability", "arch"),
    [((7, 5), 75), ((10, 3), 100), ((10, 1), 101), ((8, 8), 80), ((8, 9), 89), ((12, 1), 120)],
)
def test_a_card_that_nvrtc_does_not_know_gets_no_jetsons_code(
    monkeypatch, machine, capability, arch
):
    machine(capability)
    compiler = mock.Mock(archs=[75, 80, 86, 87, 89, 90, 100, 101, 120])  # those of NVRTC 12.8
    monkeypatch.setattr(nvrtc, "load", lambda: compiler)
    monkeypatch.setattr(card, "_open_libraries", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", mock.Mock())
    assert card.find(CUDA).arch == arch


@pytest.mark.parametrize(
    ("capability", "version", "refused"),
    [((12, 0), "3.3.0", True), ((12, 0), "3.3.1+git96", False), ((8, 9), "3.3.0", False)],
)
def test_a_triton_that_would_abort_on_the_card_is_refused(machine, capability, version, refused):
    machine(capability, triton_version=version)
    message = "Triton 3.3.0 cannot compile for sm_120; torch 2.7.1 and later bring one that can"
    assert choice.refusal("triton", CUDA, torch.float32) == (message if refused else None)


def test_a_t4_has_the_cuda_kernels_in_all_but_bfloat16_and_never_tritons(monkeypatch, machine):
    machine((7, 5))
    monkeypatch.setattr(card, "_open_libraries", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", mock.Mock())
    assert choice.refusal("cuda", CUDA, torch.float32) is None
    assert choice.refusal("cuda", CUDA, torch.float16) is None
    assert "on sm_75, found torch.bfloat16" in choice.refusal("cuda", CUDA, torch.bfloat16)
    assert "sm_80 or later, found sm_75" in choice.refusal("triton", CUDA, torch.float32)


@pytest.mark.usefixtures("_no_extension")
def test_an_old_card_is_not_told_to_reinstall(machine):
    machine((7, 0))
    with one_warning("sm_75 or later, found sm_70"):
        assert chosen(CUDA) is None


@pytest.mark.usefixtures("_no_extension")
def test_windows_is_not_told_to_install_a_compiler(monkeypatch, machine):
    machine((8, 9))
    monkeypatch.setattr(choice, "sys", mock.Mock(platform="win32"))
    with warnings_of_ours() as ours:
        assert chosen(CPU) is None
    (message,) = ours
    assert "install fastrnn again with pip's --verbose" in message
    assert "g++" not in message


@pytest.mark.usefixtures("_no_extension")
def test_without_a_c_compiler_triton_is_no_way_out(monkeypatch, machine):
    machine((8, 9))
    monkeypatch.setattr(toolchain, "_start", mock.Mock(side_effect=RuntimeError("No C compiler")))
    with warnings_of_ours() as ours:
        assert chosen(CUDA) is None
    assert [("Python's headers" in each, "No C compiler" in each) for each in ours] == [
        (True, False),
        (True, True),
    ]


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


def test_tf32_follows_cudnns_flag():
    for allowed in (False, True):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            assert gpu.precision(CUDA, torch.float32) == ("tf32" if allowed else "float32")


@pytest.mark.skipif(torch.__version__ < "2.9", reason="has one flag for all of cuDNN")
def test_tf32_follows_the_flag_for_rnns_once_a_submodule_hides_it():
    code = """if True:
        import torch
        from fastrnn._kernels import gpu
        flags = torch.backends.cudnn.rnn
        import torch.backends.cudnn.rnn  # as moving a recurrent layer to a GPU does
        for flags.fp32_precision in ("ieee", "tf32"):
            print(gpu.precision(torch.device("cuda"), torch.float32))
        """
    assert python("-c", code).stdout.split() == ["float32", "tf32"]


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
    with mock.patch.object(autograd, "apply", wraps=autograd.apply) as run:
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
    assert fastrnn._ops.autocast_dtype(call) == torch.float16


def test_a_number_may_stand_for_bidirectional():
    layer, x = fastrnn.GRU(4, 6, bidirectional=1).double(), torch.randn(5, 3, 4).double()
    assert layer(x)[0].shape == (5, 3, 12)


def test_what_a_shape_has_decided_is_not_decided_again(monkeypatch):
    monkeypatch.setattr(choice, "_MOST_CHOICES", 4)
    layer = fastrnn.GRU(6, 6, num_layers=3).requires_grad_(False)
    with mock.patch.object(cpu, "routes_for", wraps=cpu.routes_for) as routes:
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
    if mock_gpu.RUNNING or not GPU:  # without cuDNN
        monkeypatch.setattr(torch, "gru", lambda x, h, *rest: CudnnRnn.apply(x, h))
    where = {"device": CUDA if GPU else CPU, "dtype": torch.float64}
    layer, x = fastrnn.GRU(4, 4, **where), torch.randn(5, 3, 4, **where, requires_grad=True)
    (slope,) = torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"no second derivatives.*backend='reference'"):
        slope.square().sum().backward()


def test_each_thread_launches_once_to_get_its_context():
    x = mock.Mock(is_cuda=True, device="cuda:0")
    for threads in (1, 2):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            list(thread.map(gpu.ensure_context, [x, x]))
        assert x.new_zeros.call_count == threads
