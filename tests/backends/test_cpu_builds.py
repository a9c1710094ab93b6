"""Other builds of the C++ kernels: under sanitizers, by clang, and for Arm."""

import platform
import shutil

import pytest

from tests.processes import preloading, python

pytestmark = pytest.mark.slow

TEST_WITH = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("fastrnn._native", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
from fastrnn._kernels import cpu
assert cpu._native.__file__ == sys.argv[1]
sys.exit(pytest.main(["-qx", "--capture=sys", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""
SUITE = "tests/backends/test_cpu.py", "tests/backends/test_oracle.py", "-k", "cpu"


def build(folder, compiler, flags=""):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    places = "--build-lib", folder, "--build-temp", folder
    process = python("setup.py", "build_ext", *places, CXX=compiler, CXXFLAGS=flags)
    library = folder / "fastrnn" / "_native.abi3.so"
    assert library.exists(), process.stdout[-4000:]  # the extension is optional
    return library


def test_clean_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    # Optimised, the instrumented kernels take ten times as long to compile.
    flags = "-O0 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    library = build(tmp_path, "g++", flags)
    environment = {"LD_PRELOAD": preloading("libasan.so"), "ASAN_OPTIONS": "detect_leaks=0"}
    python("-c", TEST_WITH, library, *SUITE, CUDA_VISIBLE_DEVICES="", **environment)


def test_built_by_clang_as_on_macos(tmp_path):
    python("-c", TEST_WITH, build(tmp_path, "clang++", "-Werror"), SUITE[0])


@pytest.mark.skipif(platform.machine() == "aarch64", reason="every other test runs that build")
def test_compiles_for_arm(tmp_path):
    binary = build(tmp_path, "aarch64-linux-gnu-g++", "-Werror").read_bytes()
    assert int.from_bytes(binary[18:20], "little") == 183  # ELF's e_machine for AArch64
    assert b"neon" in binary
