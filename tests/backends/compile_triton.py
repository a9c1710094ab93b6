"""Compiles what the Triton backend would launch on a GPU that is not here.

    python -m tests.backends.compile_triton ARCH CELL [--shapes ragged]

The real launcher runs on CPU tensors, with each launch turned into a compilation, so Triton sees
the constants and alignments of a real call. Prints one JSON line for each distinct kernel.
"""

import argparse
import itertools
import json

import torch

import fastrnn
from benchmarks.static import sass
from benchmarks.static.recording import Gpu, launches_on
from tests.oracle import build

PRECISIONS = {
    "tf32": torch.float32,
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}
MULTIPROCESSORS = 128
# (T, B, I, H). Between them they reach every launch setting, which a test asserts.
ALIGNED = [(2, 2, 32, 32), (2, 2, 64, 64), (2, 2, 32, 128), (2, 2, 32, 256)]
ALIGNED += [(2, 2, 512, 512), (2, 40, 512, 512)]
RAGGED = [(2, 2, 1, 1), (2, 2, 3, 63), (2, 2, 60, 101), (2, 2, 3, 201)]
RAGGED += [(2, 2, 3, 200), (2, 2, 131, 257), (2, 40, 131, 264)]
SHAPES = {"aligned": ALIGNED, "ragged": RAGGED, "sample": [(2, 2, 32, 32), (2, 2, 32, 128)]}


def describe(launch):
    kernel = sass.disassemble(launch.cubin, launch.name)
    found = {"kernel": launch.name, "shared": launch.shared_bytes}
    return found | sass.resources(launch.cubin)[launch.name] | {"mma": kernel.count(*sass.MMA) > 0}


def compiled_kernels(arch, cell, precision, shape):
    steps, rows, inputs, hidden = shape
    dtype = PRECISIONS[precision]
    layer = build(fastrnn, cell, inputs, hidden, backend="triton", dtype=dtype)
    x = torch.zeros(steps, rows, inputs, dtype=dtype, requires_grad=True)
    with launches_on(Gpu(arch, MULTIPROCESSORS), tf32=precision == "tf32") as launches:
        layer(x)[0].sum().backward()
    return [launch for launch in launches if launch.cubin]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", type=int)
    parser.add_argument("cell")
    parser.add_argument("--shapes", choices=SHAPES, default="aligned")
    parser.add_argument("--precisions", nargs="+", default=list(PRECISIONS))
    args = parser.parse_args()
    seen = set()
    for precision, shape in itertools.product(args.precisions, SHAPES[args.shapes]):
        for kernel in compiled_kernels(args.arch, args.cell, precision, shape):
            if kernel.cubin not in seen:
                seen.add(kernel.cubin)
                print(json.dumps({"precision": precision, "shape": shape, **describe(kernel)}))


if __name__ == "__main__":
    main()
