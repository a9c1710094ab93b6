"""Opens a GPU for the launcher, and gives it torch's stream and cuBLAS handle."""

import functools
import os
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from fastrnn import _native, _torch_private
from fastrnn._kernels import gpu
from fastrnn._kernels.cuda import nvrtc

if sys.platform == "win32":  # where torch has loaded cuBLAS, and a look-up stays within one library
    DRIVER = "nvcuda.dll"
    LINKS_CUBLAS = Path(f"cublas64_{str(torch.version.cuda).partition('.')[0]}.dll")
else:
    DRIVER = "libcuda.so.1"
    LINKS_CUBLAS = Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"


class Card(NamedTuple):
    ordinal: int
    arch: int  # to compile for
    multiprocessors: int
    compiler: nvrtc.Nvrtc

    @property
    def has_fast_tensor_cores(self) -> bool:
        """Whether tf32 beats plain float32, as in a data centre and not on an RTX card."""
        return self.arch == 80 or 90 <= self.arch < 110

    @property
    def has_tf32_and_bfloat16(self) -> bool:
        """Whether its tensor cores take more than float16, as a T4's and an RTX 20's do not."""
        return self.arch >= 80

    def stream(self) -> int:
        if _torch_private.MISSING:
            return torch.cuda.current_stream(self.ordinal).cuda_stream
        return int(_torch_private.current_raw_stream(self.ordinal))  # builds no `Stream`

    def blas(self) -> int:
        """Returns torch's cuBLAS handle, which has the current stream and a workspace."""
        with torch.cuda.device(self.ordinal):
            return int(torch.cuda.current_blas_handle())


@functools.cache
def find(device: torch.device) -> Card | str:
    """Returns the card behind a device, or says why our kernels cannot run on it."""
    if reason := gpu.device_refusal(device):
        return reason
    compiler = nvrtc.load()
    if isinstance(compiler, str):
        return compiler
    major, minor = torch.cuda.get_device_capability(device)
    # A CUBIN for sm_X0 runs on every card of that major version. One for a minor version in between
    # may be a Jetson's, such as sm_87 or sm_101, which runs nowhere else.
    archs = {10 * major, 10 * major + minor} & set(compiler.archs)
    if not archs:
        return f"{compiler.version} cannot compile for sm_{major}{minor}"
    if reason := _open_libraries():
        return reason
    ordinal = torch.cuda.current_device() if device.index is None else device.index
    multiprocessors = torch.cuda.get_device_properties(ordinal).multi_processor_count
    return Card(ordinal, max(archs), multiprocessors, compiler)


@functools.cache
def _open_libraries() -> str | None:
    try:
        _native.cuda_open(os.fsencode(DRIVER), os.fsencode(LINKS_CUBLAS))
    except RuntimeError as error:
        return f"CUDA's driver or cuBLAS did not load ({error})"
    return None
