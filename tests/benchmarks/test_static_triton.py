"""The counts of the Triton kernels, and that "auto" is right to prefer the CUDA ones."""

import json

import pytest
import torch

from benchmarks.static import counts, sass
from fastrnn._bench.workloads import WORKLOADS
from fastrnn._ops import choice
from tests.processes import python

pytestmark = pytest.mark.slow

# Estimates, in microseconds. Triton launches from Python, and "cuda" from C++.
LAUNCH = {"cuda": 4, "triton": 20}
INSTRUCTION = 0.001  # two cycles, since two warps share a scheduler


def counted(backend, *options):
    command = "-m", "benchmarks.static", "--json", "--backend", backend, *options
    return json.loads(python(*command).stdout)


def test_a_streamed_step_is_multiplied_out_to_its_whole_product(tmp_path):
    """16 rows by 4 gates of 256 by 256, among 8 warps, at 16 x 8 x 8 for each `mma`."""
    found = counted("triton/streamed", "--workloads", "legged", "--keep", tmp_path)
    (kept,) = (tmp_path / "sm_89" / "legged").glob("*streamed_forward.cubin")
    kernel = sass.disassemble(kept.read_bytes(), "streamed_forward")

    def only_mma(loop):
        body = [each for each in loop.body if each.opcode in sass.MMA]
        return sass.Loop(body, [*map(only_mma, loop.inner)])

    trips, (step,) = (256 // 64, 256 // 32), kernel.inner
    assert counts.issued(only_mma(step), trips) == 16 * 4 * 256 * 256 // 8 // (16 * 8 * 8)
    assert counts.issued(step, trips) == found["sm_89"]["legged"]["step_instructions"]


def test_auto_prefers_the_backend_that_counts_no_worse():
    """That is in what cannot overlap, which is the launches and a persistent loop's steps; in the
    instructions for each `mma`, where both have tiles; and in spills."""
    first, second = choice.backends_for(torch.device("cuda"))
    found = {backend: counted(backend) for backend in (first, second)}

    def costs(backend, arch, name):
        of, workload = found[backend][arch][name], WORKLOADS[name]
        instructions = workload.steps * workload.layers * (of["step_instructions"] or 0)
        serial = of["launches"] * LAUNCH[backend] + instructions * INSTRUCTION
        return serial, of["instructions_per_mma"], of["spills"]

    for arch in found[first]:
        for name in WORKLOADS:
            pairs = zip(costs(first, arch, name), costs(second, arch, name), strict=True)
            assert all(a <= b for a, b in pairs if None not in (a, b)), (arch, name)
