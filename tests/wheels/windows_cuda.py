"""Runs the CUDA backend of an installed wheel on Windows, with no GPU.

NVIDIA's NVRTC compiles the kernels, and the launcher hands them to a mock driver, which computes
nothing. MOCK_DRIVER names the DLL built from nvcuda.c.
"""

import ctypes
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def lib(tmp_path_factory):
    """A torch/lib with the DLLs of torch's build for CUDA 12, on the search path as torch's is."""
    (lib := tmp_path_factory.mktemp("Łódź") / "torch" / "lib").mkdir(parents=True)
    for dll in Path(torch.__file__).parents[1].glob("nvidia/cuda_nvrtc/bin/*.dll"):
        shutil.copy(dll, lib)
    for name in ("nvcuda.dll", "cublas64_12.dll"):
        shutil.copy(os.environ["MOCK_DRIVER"], lib / name)
    with (
        os.add_dll_directory(lib),
        mock.patch.object(torch, "__file__", str(lib.with_name("__init__.py"))),
        mock.patch.object(torch.version, "cuda", "12.8"),
    ):
        yield lib


def test_compiles_caches_and_launches(lib, tmp_path, monkeypatch):
    import fastrnn
    from fastrnn._kernels import gpu
    from fastrnn._kernels.cuda import card, programs
    from fastrnn._ops import choice, verify

    monkeypatch.setenv("FASTRNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gpu, "device_refusal", lambda device: None)
    monkeypatch.setattr(verify, "fault", lambda *arguments: None)
    monkeypatch.setattr(card.Card, "stream", lambda self: 0x5EA)
    monkeypatch.setattr(card.Card, "blas", lambda self: 0xB1A5)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    properties = mock.Mock(multi_processor_count=128)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)

    def launches():
        dlls = (ctypes.CDLL(str(lib / name)) for name in ("nvcuda.dll", "cublas64_12.dll"))
        logs = [(ctypes.c_char * 4096).in_dll(dll, "mock_log") for dll in dlls]
        for log in logs:
            log.value = b""
        fastrnn.GRU(8, 16, backend="cuda/row")(torch.randn(4, 2, 8))[0].sum().backward()
        return b"".join(log.value for log in logs).decode().split()

    compiled = launches()
    assert {"row_forward", "row_backward", "cublasGemmEx"} <= set(compiled)

    for cached in (programs.function, programs._module):
        cached.cache_clear()
    choice.forget()
    monkeypatch.setattr(card.find(CPU).compiler, "compile", mock.Mock(side_effect=AssertionError))
    assert launches() == compiled


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-q", "--noconftest", "--import-mode=importlib"]))
