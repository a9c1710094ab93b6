"""Every launch configuration compiles for every card, and fits it."""

import itertools
import json
from unittest import mock

import pytest
import torch
import triton
from packaging.version import Version

from fastrnn._kernels import triton as backend
from fastrnn._kernels.contract import Job, Sizes
from fastrnn._kernels.triton import plan, products
from tests.backends.cards import SHARED_KIB
from tests.backends.compile_triton import ALIGNED, MULTIPROCESSORS, PRECISIONS, RAGGED
from tests.oracle import ALL_CELLS
from tests.processes import python

# Unaligned rows need an address for each element, which pushes a few words out of the registers.
RAGGED_SPILL_BYTES = 32


def cases():
    for arch, cell, shapes in itertools.product(SHARED_KIB, ALL_CELLS, ("aligned", "ragged")):
        yield pytest.param(arch, cell, shapes, " ".join(PRECISIONS), marks=pytest.mark.slow)
    yield 86, "lstm", "sample", "tf32"


@pytest.mark.parametrize(("arch", "cell", "shapes", "precisions"), list(cases()))
def test_fits_the_card(arch, cell, shapes, precisions):
    if arch == 120 and Version(triton.__version__) < Version("3.3"):
        pytest.skip(f"this Triton is older than sm_{arch}")
    options = ["--shapes", shapes, "--precisions", *precisions.split()]
    output = python("-m", "tests.backends.compile_triton", arch, cell, *options)
    kernels = [json.loads(line) for line in output.stdout.splitlines()]
    assert len({kernel["kernel"] for kernel in kernels}) == 7
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_KIB[arch] * 1024, kernel
        assert kernel["spilled"] <= (RAGGED_SPILL_BYTES if shapes == "ragged" else 0), kernel
        assert kernel["mma"] == (kernel["precision"] != "float32" and kernel["kernel"] != "pack")


@pytest.mark.cells_in_turn
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("cell", ALL_CELLS)
def test_the_compiled_shapes_reach_every_plan(precision, large, cell):
    device, dtype = torch.device("cpu"), PRECISIONS[precision]

    def plans(shapes):
        found = set()
        for shape in shapes:
            job = Job(cell, False, Sizes.of(cell, *shape), device, dtype, precision, True, True)
            route = backend.routes_for(job)[0]
            found |= {str(route.loop(job, way).settings) for way in (range(1), range(1, 0, -1))}
            found.add(str(products.settings(job)))
        return found

    everything = [*itertools.product((1, 9), (1, 32, 33, 5000), (1, 129), [*range(1, 300), 4096])]
    with (
        mock.patch.object(plan, "has_large_shared_memory", return_value=large),
        mock.patch.object(plan, "multiprocessors", return_value=MULTIPROCESSORS),
    ):
        assert plans(everything) == plans(RAGGED)
        assert plans(shape for shape in everything if shape[3] % 16 == 0) == plans(ALIGNED)
