"""A GPU on the CPU: the shipped CUDA sources, compiled by g++, behind a mock driver.

The real launcher runs them. This shows wrong arithmetic and indices, misaligned accesses, and races
within a block or a cooperative launch. It shows nothing of speed.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import triton

from fastrnn import _native
from fastrnn._kernels.cuda import cache, card, programs
from fastrnn._ops import choice
from tests.emulator import blas

HERE = Path(__file__).parent
STREAM, BLAS = 0x5EA, 0xB1A5
SANITIZER = os.environ.get("FASTRNN_SANITIZER")  # "thread" or "address", with its library preloaded
CXX = ["g++", "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing"]


def own_sources():
    return {path.name: path.read_text() for path in sorted(HERE.glob("*.[hc]*"))}


def run_compiler(sources, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in sources.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        command = [*CXX, "-I.", *arguments, "-o", "built.so"]
        environment = os.environ | {"LD_PRELOAD": ""}
        result = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True
        )
        if result.returncode:
            raise RuntimeError(result.stderr)
        return Path(folder, "built.so").read_bytes()


class HostCompiler:
    """Stands in for NVRTC."""

    archs = (75, 80, 86, 89, 90, 100, 120)
    _inputs = repr((CXX, SANITIZER, own_sources(), Path(__file__).read_text()))
    version = f"g++ in the emulator ({hashlib.sha256(_inputs.encode()).hexdigest()[:16]})"

    def compile(self, name, sources, options):
        kernels = re.findall(r"__launch_bounds__\(([\w:]+).*?\)\s+(\w+)\(", sources[name])
        (namespace,) = re.findall(r"^namespace (\S+) {", sources[name], re.MULTILINE)
        entries = "".join(f"EMULATE({kernel}, {bounds})" for bounds, kernel in kernels)
        main = f'#include "{name}"\nnamespace {namespace} {{ {entries} }}'
        files = own_sources() | sources | {"main.cpp": main}
        files["cuda/kernels/ptx.cuh"] = files["ptx.cuh"]
        # A misaligned access faults on a GPU, so it must here.
        flags = ["-O1", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        flags += [f"-fsanitize={SANITIZER}", "-g1"] if SANITIZER else []
        defines = [option for option in options if option.startswith("-D")]
        job = files, *flags, *defines, "main.cpp"  # alike for every architecture
        return cache.fetch(repr((CXX, job)), lambda: run_compiler(*job))


class EmulatedCard(card.Card):
    def stream(self):
        return STREAM

    def blas(self):
        return BLAS


CARD = EmulatedCard(0, 80, 8, HostCompiler())  # with few multiprocessors, small batches are many


@functools.cache
def driver():
    """The mock, once the launcher has opened it."""
    include = Path(triton.__file__).parent / "backends/nvidia/include"  # for cuda.h
    arguments = "-O3", "-U_FORTIFY_SOURCE", f"-I{include}", "driver.cpp", "threads.cpp"
    built = cache.fetch(
        repr((CARD.compiler.version, arguments)), lambda: run_compiler(own_sources(), *arguments)
    )
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        Path(file.name).write_bytes(built)
        library = ctypes.CDLL(file.name, ctypes.RTLD_GLOBAL)  # the kernels call back into it
        _native.cuda_open(os.fsencode(file.name), os.fsencode(file.name))
    ctypes.c_void_p.in_dll(library, "mock_stream").value = STREAM
    ctypes.c_void_p.in_dll(library, "mock_blas").value = BLAS
    connect_blas(library)
    return library


def connect_blas(library):
    ctypes.c_void_p.in_dll(library, "mock_gemm").value = address_of(blas.gemm_ex)


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


@contextlib.contextmanager
def installed():
    """Makes the "cuda" backend serve CPU tensors."""
    driver()
    with mock.patch.object(card, "find", lambda device: CARD):  # noqa: PT008
        yield


@contextlib.contextmanager
def setting(name, value, kind=ctypes.c_int):
    """Changes one of the `mock_` variables of driver.cpp."""
    variable = kind.in_dll(driver(), f"mock_{name}")
    before, variable.value = variable.value, value
    try:
        yield variable
    finally:
        variable.value = before


@contextlib.contextmanager
def card_of(arch=CARD.arch, multiprocessors=CARD.multiprocessors):
    """Puts another card in the place of `CARD`."""
    other = CARD._replace(arch=arch, multiprocessors=multiprocessors)
    with (
        mock.patch.object(card, "find", lambda device: other),  # noqa: PT008
        setting("multiprocessors", multiprocessors),
    ):
        choice.forget()
        yield
    choice.forget()


@contextlib.contextmanager
def recorded_calls():
    """The names of the calls made of the driver; for a launch, the kernel's."""
    calls = []
    observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda name: calls.append(name.decode()))
    with setting("observer", address_of(observer), ctypes.c_void_p):
        yield calls


@contextlib.contextmanager
def reloaded(edits=None):
    """Forgets loaded programs. `edits` maps a kernels' file to a function of its text. The
    file "ptx.cuh" is the emulator's."""
    sources = (
        programs.sources() | {"ptx.cuh": own_sources()["ptx.cuh"]} if edits else programs.sources()
    )
    for file, edit in (edits or {}).items():
        name = file if file == "ptx.cuh" else f"cuda/kernels/{file}"
        assert edit(sources[name]) != sources[name]
        sources[name] = edit(sources[name])
    cached = ("function", "context", "_module")
    fresh = {name: functools.cache(getattr(programs, name).__wrapped__) for name in cached}
    with mock.patch.multiple(programs, **fresh, sources=lambda: sources):
        choice.forget()
        yield
    choice.forget()
