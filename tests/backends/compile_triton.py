"""Compiles what the Triton backend would launch on a GPU that is not here.

    python -m tests.backends.compile_triton ARCH CELL [--ragged]

The real launcher runs on CPU tensors, with each launch turned into a compilation, so Triton sees
the constants and alignments of a real call. Prints one JSON line for each distinct kernel.
"""

import argparse
import itertools
import json
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import fastrnn
from benchmarks.static.sass import resources
from fastrnn._backends import gpu, verify
from fastrnn._backends import triton as backend

PRECISIONS = {
    "tf32": torch.float32,
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}
# (T, B, I, H). Between them they reach every branch of the plan, which a test asserts.
ALIGNED = [(2, 2, 32, 32), (2, 2, 64, 64), (2, 2, 32, 128), (2, 2, 32, 256)]
ALIGNED += [(2, 2, 512, 512), (2, 40, 512, 512)]
RAGGED = [(2, 2, 1, 1), (2, 2, 3, 63), (2, 2, 60, 101), (2, 2, 3, 201)]
RAGGED += [(2, 2, 3, 200), (2, 2, 131, 257), (2, 40, 131, 264)]


class AbsentGpu:
    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def describe(kernel):
    (used,) = resources(kernel.asm["cubin"]).values()
    tensor_cores = "mma" in kernel.asm["ptx"]
    return used | {"kernel": kernel.name, "shared": kernel.metadata.shared, "mma": tensor_cores}


def compiled_kernels(arch, cell, precision, shape):
    steps, rows, inputs, hidden = shape
    dtype, kernels = PRECISIONS[precision], []

    def compile_instead(function, grid):
        return lambda *args, **kwargs: kernels.append(function.warmup(*args, grid=grid, **kwargs))

    with (
        mock.patch.object(JITFunction, "__getitem__", compile_instead),
        mock.patch.object(verify, "fault", return_value=None),
        mock.patch.object(backend, "refusal", return_value=None),
        mock.patch.object(gpu, "allows_tf32", return_value=precision == "tf32"),
        mock.patch.object(backend.plan, "has_large_shared_memory", return_value=arch in (80, 90)),
    ):
        layer = getattr(fastrnn, cell.upper())(inputs, hidden, backend="triton", dtype=dtype)
        x = torch.zeros(steps, rows, inputs, dtype=dtype, requires_grad=True)
        layer(x)[0].sum().backward()
    return kernels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", type=int)
    parser.add_argument("cell")
    parser.add_argument("--ragged", action="store_true")
    parser.add_argument("--precisions", nargs="+", default=list(PRECISIONS))
    args = parser.parse_args()
    triton.runtime.driver.set_active(AbsentGpu(args.arch))
    seen = set()
    for precision, shape in itertools.product(args.precisions, RAGGED if args.ragged else ALIGNED):
        for kernel in compiled_kernels(args.arch, args.cell, precision, shape):
            if kernel.hash not in seen:
                seen.add(kernel.hash)
                print(json.dumps({"precision": precision, "shape": shape, **describe(kernel)}))


if __name__ == "__main__":
    main()
