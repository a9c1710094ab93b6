"""Finds the OpenMP runtime that torch has loaded, whose threads the CPU kernels borrow."""

import ctypes
import sys
from pathlib import Path

import torch

from fastrnn import _native

# The library in torch/lib, and the functions of `OpenMp` in csrc/cpu/runtime.h, in its order.
_QUERIES = ("omp_get_thread_num", "omp_get_num_threads")
if sys.platform == "win32":
    _LIBRARY = "libiomp5md.dll"
    _FUNCTIONS = ("_vcomp_fork", "_vcomp_barrier", *_QUERIES, "_vcomp_set_num_threads")
else:
    # A look-up there goes on into the runtime that torch links: GCC's, or on macOS LLVM's.
    _LIBRARY = "libtorch_cpu.*"
    _FUNCTIONS = ("GOMP_parallel", "GOMP_barrier", *_QUERIES, None)


def lend_to_kernels() -> bool:
    """Hands the runtime's functions to the extension. Returns False if torch has no runtime."""
    for path in Path(torch.__file__).with_name("lib").glob(_LIBRARY):
        try:
            library = ctypes.CDLL(str(path))
            functions = [library[name] if name else ctypes.c_void_p() for name in _FUNCTIONS]
        except (OSError, AttributeError):
            continue
        _native.use_openmp(*(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions))
        return True
    return False
