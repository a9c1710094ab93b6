"""A mock GPU under torch's real CUDA code: `python -m tests.mock_gpu COMMAND...`.

The command and its children load a mock of CUDA's runtime, its driver and cuBLAS. torch then uses
its own allocator, streams, graphs, generator and autograd thread. Device memory is host memory, so
everything has values:

    torch's ops       run on CPU views (values.cpp), and the two that only CUDA has in cells.py
    our CUDA kernels  run in the emulator, through the real launcher
    Triton's kernels  run in its interpreter
    a graph           records all of those, and replays them on the same addresses

It refuses what CUDA forbids in a capture, work for another device, and a replay that uses freed
memory. It shows nothing of speed, of races between streams or blocks, of cuDNN, or of NCCL.
"""

import ctypes
import os

from tests.mock_gpu import build

ARCH = "FASTRNN_MOCK_GPU"  # the variable that names the card, as in 89 for sm_89
RUNNING = build.DRIVER in os.environ.get("LD_PRELOAD", "") and ARCH in os.environ


def environment():
    """The variables that put a process on the mock."""
    folder = build.folder()
    paths = [build.HERE / "site", *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        ARCH: os.environ.get(ARCH, "89"),  # an RTX 4090's
        "LD_PRELOAD": str(folder / build.DRIVER),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "PYTORCH_KERNEL_CACHE_PATH": str(folder),
        "FASTRNN_CACHE_DIR": str(build.TESTS.parent / "build" / "cache"),
    }


def library():
    return ctypes.CDLL(build.DRIVER)


def count(name):
    """How many "graph_launches" or "syncs" this process has made."""
    return ctypes.c_long.in_dll(library(), f"mock_{name}").value
