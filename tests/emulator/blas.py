"""`cublasGemmEx` on host memory. Its constants are read from NVIDIA's own headers."""

import ctypes
import functools
import re
from ctypes import POINTER, c_float, c_int, c_void_p
from pathlib import Path

import torch

from tests.oracle import to_tf32

_SCALAR, _MATRIX = POINTER(c_float), (c_void_p, c_int, c_int)


@functools.cache
def constants():
    folder = Path(torch.__file__).parents[1] / "nvidia"
    headers = [*folder.glob("*/include/cublas_api.h"), *folder.glob("*/include/library_types.h")]
    text = "".join(header.read_text() for header in headers)
    return {name: int(value) for name, value in re.findall(r"\b(CU\w+) += +(-?\d+)", text)}


def column_major(address, dtype, stride, rows, columns):
    memory = (ctypes.c_char * (((columns - 1) * stride + rows) * dtype.itemsize)).from_address(
        address
    )
    return torch.frombuffer(memory, dtype=dtype).as_strided((rows, columns), (1, stride))


@ctypes.CFUNCTYPE(c_int, *[c_int] * 5, _SCALAR, *_MATRIX * 2, _SCALAR, *_MATRIX, c_int, c_int)
def gemm_ex(op_a, op_b, m, n, k, alpha, *rest):
    named = constants()
    a, b, beta, c, (compute, algorithm) = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10:]
    kinds = {"32F": torch.float32, "16F": torch.float16, "16BF": torch.bfloat16}
    dtypes = {named[f"CUDA_R_{kind}"]: dtype for kind, dtype in kinds.items()}
    # Whether the products are in tf32. Plain 32F would follow whatever mode the handle is in.
    modes = (
        {"32F": False}
        if dtypes[a[1]] != torch.float32
        else {"32F_PEDANTIC": False, "32F_FAST_TF32": True}
    )
    modes = {named[f"CUBLAS_COMPUTE_{mode}"]: tf32 for mode, tf32 in modes.items()}
    supported = a[1] == b[1] and dtypes[c[1]] in (dtypes[a[1]], torch.float32) and compute in modes
    if not supported or algorithm != named["CUBLAS_GEMM_DEFAULT"] or (alpha[0], beta[0]) != (1, 0):
        return named["CUBLAS_STATUS_NOT_SUPPORTED"]

    matrices = []
    for (address, kind, stride), op, shape in (
        (a, op_a, (m, k)),
        (b, op_b, (k, n)),
        (c, 0, (m, n)),
    ):
        transposed = op == named["CUBLAS_OP_T"]
        shape = shape[::-1] if transposed else shape
        if not address or stride < shape[0]:
            return named["CUBLAS_STATUS_INVALID_VALUE"]
        matrix = column_major(address, dtypes[kind], stride, *shape)
        matrices.append(matrix.T if transposed else matrix)
    rounds = modes[compute] and min(m, k) >= 512  # tf32 is allowed, and never promised
    a, b = (to_tf32(matrix) if rounds else matrix.float() for matrix in matrices[:2])
    matrices[2].copy_(a @ b)
    return named["CUBLAS_STATUS_SUCCESS"]
