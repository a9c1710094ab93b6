"""Draws a small scan and runs it on a route, for `verify.py` to compare with the reference."""

import torch
from torch import Tensor

from fastrnn._kernels.contract import Job
from fastrnn._kernels.scan.contract import ScanCall
from fastrnn._ops.launch import Candidate
from fastrnn._ops.scan_launch import ScanPlan


def draw(job: Job) -> tuple[ScanCall, list[Tensor]]:
    """Draws a call on the CPU and its results' gradients, from a generator of its own."""
    generator = torch.Generator().manual_seed(0)

    def like(shape: tuple[int, ...] | None, dtype: torch.dtype) -> Tensor:
        values = torch.rand(shape or (), generator=generator, device="cpu", dtype=torch.float32)
        if dtype != torch.bool:
            return (1.4 * values - 0.7).to(dtype)  # two such parts lie within the unit circle
        values.select(int(not job.batch_first), 0).fill_(1)  # an open row, so no result is zero
        return values < 0.15

    a, b, h, done, reset = (like(each.shape, each.dtype) for each in ScanPlan(job).inputs)
    incoming = [like(result.shape, result.dtype) for result in (b, h)]
    return ScanCall(job.cell, job.batch_first, a, b, h, done, reset), incoming


def by_kernels(candidate: Candidate, call: ScanCall, incoming: list[Tensor]) -> list[Tensor]:
    """Returns the results, and then their gradients if the job has any."""
    plan: ScanPlan = candidate.prepare()
    out, h_n, saved = plan.forward(call)
    if not candidate.job.gradients:
        return [out, h_n]
    return [out, h_n, *plan.backward(call._replace(done=None, reset=None), saved, *incoming)]
