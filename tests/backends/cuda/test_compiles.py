"""NVRTC compiles every kernel for every card, without spills."""

import contextlib
import ctypes
import itertools

import pytest

from benchmarks.static.sass import resources
from fastrnn._kernels.cuda import nvrtc, programs
from tests.backends.cards import SHARED_KIB
from tests.backends.cuda.jobs import PRECISIONS, every_kernel
from tests.oracle import ALL_CELLS


def cases():
    for arch, cell, precision in itertools.product(SHARED_KIB, ALL_CELLS, PRECISIONS):
        yield pytest.param(arch, cell, precision, 1, marks=pytest.mark.slow)
    yield 86, "lstm", "tf32", 128  # the fullest registers


@pytest.mark.parametrize(("arch", "cell", "precision", "least_hidden"), list(cases()))
def test_compiles_without_spills_and_fits_the_card(arch, cell, precision, least_hidden):
    compiler = nvrtc.load()
    if arch not in compiler.archs:
        pytest.skip(f"{compiler.version} is older than sm_{arch}")
    for kernel in every_kernel(cell, precision, least_hidden):
        used = resources(programs.build(compiler, arch, kernel.program))[kernel.name]
        assert used["spilled"] == 0, (kernel, used)
        assert used["static_shared"] + kernel.shared_bytes <= SHARED_KIB[arch] << 10, (kernel, used)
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
