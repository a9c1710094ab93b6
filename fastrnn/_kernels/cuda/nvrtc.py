"""Calls the NVRTC that torch's wheel brings, through ctypes."""

import contextlib
import ctypes
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

# The folders of site-packages where torch's wheels put NVRTC. Old wheels do not load it themselves.
_FOLDERS = ("nvidia/cu{major}/lib", "nvidia/cuda_nvrtc/lib", "torch/lib")
_BUILTINS = "nvrtc-builtins64_*.dll" if sys.platform == "win32" else "libnvrtc-builtins.so*"


class Nvrtc:
    """NVIDIA's run-time compiler, with its `version` and the `archs` that it compiles for."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = c_char_p
        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        archs = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", archs)
        self.archs = list(archs)
        # NVRTC reports no patch level, so the file's size tells two patches apart.
        size = Path(path).stat().st_size if Path(path).is_file() else 0
        self.version = f"NVRTC {major.value}.{minor.value} ({size} bytes)"

    def compile(self, name: str, sources: Mapping[str, str], options: Sequence[str]) -> bytes:
        """Compiles to machine code, since a driver older than the compiler rejects its PTX."""
        program = c_void_p()
        self._call(
            "nvrtcCreateProgram", byref(program), sources[name].encode(), b"program.cu",
            len(sources), _strings(list(sources.values())), _strings(list(sources)),
        )  # fmt: skip
        try:
            with _locale_kept():
                failed = self._library.nvrtcCompileProgram(program, len(options), _strings(options))
            if failed:
                log = self._read("ProgramLog", program).rstrip(b"\0\n").decode(errors="replace")
                raise RuntimeError(f"{self.version} could not compile {name}: {log}")
            return self._read("CUBIN", program)
        finally:
            self._call("nvrtcDestroyProgram", byref(program))

    def _read(self, what: str, program: c_void_p) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{what}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def _call(self, function: str, *arguments: Any) -> None:
        if status := self._library[function](*arguments):
            error = self._library.nvrtcGetErrorString(status).decode()
            raise RuntimeError(f"{function} failed with {error}")


@functools.cache
def load() -> Nvrtc | str:
    """Loads the compiler, or says why there is none."""
    major = (torch.version.cuda or "").partition(".")[0]
    failure = None
    for path in _candidates(major):
        try:
            # NVRTC opens its builtins by name, and its folder may be on no search path.
            for builtins in path.parent.glob(_BUILTINS) if path.is_file() else ():
                ctypes.CDLL(str(builtins))
            return Nvrtc(str(path))
        except (OSError, AttributeError, RuntimeError) as error:
            failure = failure or error
    return f"NVRTC did not load ({failure}); it comes with torch's CUDA builds"


def _candidates(major: str) -> Iterator[Path]:
    """Yields the files of NVRTC that torch brought, and last the name of the system's."""
    if sys.platform == "win32":
        name = "nvrtc64_112_0.dll" if major == "11" else f"nvrtc64_{major}0_0.dll"
        patterns = [name]
    else:
        name = "libnvrtc.so.11.2" if major == "11" else f"libnvrtc.so.{major}"
        patterns = [f"libnvrtc.so.{major}*", f"libnvrtc-????????.so.{major}*"]
    packages = Path(torch.__file__).parents[1]
    for folder, pattern in itertools.product(_FOLDERS, patterns):
        yield from sorted((packages / folder.format(major=major)).glob(pattern))
    yield Path(name)


@contextlib.contextmanager
def _locale_kept() -> Iterator[None]:
    """Restores the thread's locale. NVRTC 12.4 leaves it as C, where Python reads only ASCII."""
    if sys.platform == "win32":  # which has no `uselocale`
        yield
        return
    use = ctypes.CFUNCTYPE(c_void_p, c_void_p)(("uselocale", ctypes.CDLL(None)))
    before = use(None)
    try:
        yield
    finally:
        use(before)


def _strings(texts: Sequence[str]) -> Any:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))
