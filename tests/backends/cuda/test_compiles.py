"""NVRTC compiles every kernel for every card, without spills."""

import contextlib
import ctypes
import itertools

import pytest

from benchmarks.static.sass import disassemble, resources
from fastrnn._kernels import cuda
from fastrnn._kernels.cuda import nvrtc, programs
from fastrnn._kernels.cuda.arguments import Geometry
from fastrnn._kernels.cuda.teams import Shape
from tests.backends.cards import CUDA_SHARED_KIB
from tests.backends.cuda.jobs import PRECISIONS, absent_card, fullest_kernels, job, kernels
from tests.oracle import ALL_CELLS


def cases():
    for arch, cell, precision in itertools.product(CUDA_SHARED_KIB, ALL_CELLS, PRECISIONS):
        if arch >= 80 or precision in ("float32", "float16"):
            yield pytest.param(arch, cell, precision, marks=pytest.mark.slow)


@pytest.mark.parametrize(("arch", "cell", "precision"), list(cases()))
def test_compiles_without_spills_and_fits_the_card(arch, cell, precision):
    assert_fits(arch, fullest_kernels(arch, cell, precision))


@pytest.mark.parametrize(
    ("arch", "precision", "rows", "inputs", "hidden"),
    [
        (86, "tf32", 8, 32, 128),
        (86, "tf32", 1024, 64, 128),
        (86, "tf32", 1024, 64, 256),
        (75, "tf32", 8, 32, 128),
        (75, "float16", 1024, 64, 256),
        (75, "tf32", 4, 64, 1024),
    ],
)
def test_the_fullest_registers_do_not_spill(arch, precision, rows, inputs, hidden):
    each = job("lstm", rows, 2, inputs, hidden, precision)
    with absent_card(arch):
        found = kernels(cuda.routes_for(each)[0], each)
    assert_fits(arch, found)


def test_a_meeting_compiles_to_a_release_and_an_acquire_and_shared_data_passes_l1_by():
    """The emulator has its own ptx.cuh, so only this test sees the real one's orders."""
    with absent_card(86):
        shape = Shape.of(Geometry(job("lstm", 1024, 2, 64, 256)))
        both = {
            shape.forward(): 2 * 4,
            shape.backward(): 2 * 16,
        }  # for a first tile and a later one
    for kernel, fresh_loads in both.items():
        (loop,) = disassemble(programs.build(nvrtc.load(), 86, kernel.program), kernel.name).inner
        names = [each.mnemonic for each in loop.body]
        order = [name for name in names if name.startswith(("MEMBAR", "RED", "CCTL", "BAR"))]
        arrive = order.index("MEMBAR.ALL.GPU")
        assert order[arrive - 1].startswith("BAR")
        assert order[arrive + 1 : arrive + 3] == ["RED.E.ADD.STRONG.GPU", "CCTL.IVALL"]
        after = names[len(names) - names[::-1].index("CCTL.IVALL") :]
        assert sum(name.endswith(".STRONG.GPU") for name in after) == fresh_loads


def assert_fits(arch, found):
    compiler = nvrtc.load()
    if arch not in compiler.archs:
        pytest.skip(f"{compiler.version} is older than sm_{arch}")
    for kernel in found:
        used = resources(programs.build(compiler, arch, kernel.program))[kernel.name]
        assert used["spilled"] == 0, (kernel, used)
        assert used["static_shared"] + kernel.shared_bytes <= CUDA_SHARED_KIB[arch] << 10, (
            kernel,
            used,
        )
        assert used["registers"] * kernel.threads <= 1 << 16, (kernel, used)


def test_an_unknown_cell_does_not_compile():
    with pytest.raises(RuntimeError, match="Mgu"):
        programs.build(nvrtc.load(), 80, programs.Program("cublas", "mgu", "tf32"))


def test_an_error_gives_the_compilers_log():
    with pytest.raises(RuntimeError, match=r'could not compile a\.cu: .*"typo" is undefined'):
        nvrtc.load().compile("a.cu", {"a.cu": "__global__ void f() { typo(); }"}, [])


@pytest.mark.parametrize("body", ["", "typo();"])
def test_the_callers_locale_is_left_alone(body, monkeypatch):
    """Only some versions of NVRTC change it, so here every one does."""
    libc, compiler = ctypes.CDLL(None), nvrtc.load()
    libc.uselocale.restype = libc.newlocale.restype = ctypes.c_void_p
    original = compiler._library.nvrtcCompileProgram

    def careless(*arguments):
        libc.uselocale(ctypes.c_void_p(libc.newlocale(1, b"C", None)))
        return original(*arguments)

    monkeypatch.setattr(compiler._library, "nvrtcCompileProgram", careless)
    before = libc.uselocale(None)
    with pytest.raises(RuntimeError) if body else contextlib.nullcontext():
        compiler.compile("a.cu", {"a.cu": f"__global__ void f() {{ {body} }}"}, ["-arch=sm_80"])
    assert libc.uselocale(None) == before


def test_a_missing_compiler_is_a_reason_and_no_crash(monkeypatch, tmp_path):
    monkeypatch.setattr(nvrtc, "_candidates", lambda major: [tmp_path / "libnvrtc.so"])
    assert nvrtc.load.__wrapped__().startswith("NVRTC did not load")
