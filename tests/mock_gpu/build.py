"""Compiles the mock GPU for the installed torch, once."""

import hashlib
import importlib.metadata
import re
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
TESTS = HERE.parent
PACKAGES = Path(importlib.metadata.distribution("torch").locate_file(""))
TORCH, TRITON = PACKAGES / "torch", PACKAGES / "triton" / "backends" / "nvidia"
DRIVER, VALUES = "libcuda.so.1", "values.so"

_RUNTIME = [
    *(HERE / f"{name}.cpp" for name in ("devices", "streams", "launches")),
    *(TESTS / "emulator" / f"{name}.cpp" for name in ("driver", "threads")),
]
_PRODUCTS = re.compile("gemm|gemv|dot|trsm", re.IGNORECASE)


def folder():
    """Where the two libraries are."""
    sources = sorted([*HERE.glob("*.[ch]*"), *(TESTS / "emulator").glob("*.[ch]*"), Path(__file__)])
    key = repr([str(TORCH), importlib.metadata.version("torch"), *map(Path.read_bytes, sources)])
    built = TESTS.parent / "build" / "mock_gpu" / hashlib.sha256(key.encode()).hexdigest()[:16]
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as draft:
            _compile(Path(draft))
            built.mkdir(exist_ok=True)
            for file in Path(draft).glob("*.so*"):
                file.replace(built / file.name)
    return built


def _compile(out):
    headers = [TESTS, *PACKAGES.glob("nvidia/*/include"), TORCH / "include"]
    headers.append(TRITON / "include")  # has those that wheels lack
    compiler = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", *(f"-I{path}" for path in headers)]
    (out / "rest.cpp").write_text(_the_rest())
    driver = ["-O3", "-U_FORTIFY_SOURCE", *_RUNTIME, "rest.cpp", f"-Wl,-soname,{DRIVER}"]
    # Before torch 2.7, its wheels have the old ABI of strings.
    new_abi = bool(re.search(rb"_ZN3c10\w*B5cxx11", (TORCH / "lib" / "libc10.so").read_bytes()))
    compiler += [f"-D_GLIBCXX_USE_CXX11_ABI={new_abi:d}", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
    values = [
        "-O1",
        HERE / "values.cpp",
        f"-L{TORCH / 'lib'}",
        "-ltorch_cpu",
        "-ltorch_cuda",
        "-lc10_cuda",
    ]
    jobs = [
        subprocess.Popen([*compiler, *arguments, "-o", name], cwd=out)
        for name, arguments in ((DRIVER, driver), (VALUES, values))
    ]
    if any([job.wait() for job in jobs]):  # noqa: C419
        raise SystemExit("the mock GPU did not compile")
    (out / "libcuda.so").symlink_to(DRIVER)  # which Triton links


def _the_rest():
    """Weak definitions of all that torch and Triton import from CUDA. Only cuBLAS's succeed."""
    names = "torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc"
    libraries = [TORCH / "lib" / f"lib{name}.so" for name in names]
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    imported += (TRITON / "driver.c").read_text()
    lines = ['extern "C" int mock_product(void*), mock_lacks(const char*);']
    for name in sorted(set(re.findall(r"\b(cublas\w+|cu(?:da)?(?!File)[A-Z]\w+)", imported))):
        blas = "mock_product(handle)" if _PRODUCTS.search(name) else "0"
        result = blas if name.startswith("cublas") else "mock_lacks(__func__)"
        lines.append(f'extern "C" [[gnu::weak]] long {name}(void* handle) {{ return {result}; }}')
    return "\n".join(lines)
