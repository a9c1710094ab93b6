"""Defines what a scan kernel is given, and what it provides.

T steps, B rows, and W numbers in a row's state. A complex unit is two real numbers side by side,
so that it may have 16 bits, and so that an export holds no complex number.

A scan has the same `Job` and `Route` as the other cells. Its job's `cell` is a key of `SCANS`, and
its I and H are both W. Its launcher is a `ScanLauncher`.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastrnn._kernels.contract import Job, Sizes


class Kind(NamedTuple):
    """The form of a scan's arguments. `csrc/scans.h` has its arithmetic."""

    coefficients: int = 1  # C: the values of `a` for one unit
    complex: bool = False
    fixed: bool = False  # every step and row has the same `a`
    gated: bool = False  # the output is not h, so forward saves h for backward
    projects: bool = False  # `a` is the weights, and the kernel multiplies them with `b` itself


SCANS = {
    "scan": Kind(),
    "fixed_scan": Kind(fixed=True),
    "complex_scan": Kind(complex=True),
    "fixed_complex_scan": Kind(complex=True, fixed=True),
    "mingru": Kind(coefficients=3, gated=True),
    "mingru_layer": Kind(coefficients=3, gated=True, projects=True),  # for float32 on the CPU
}


class ScanCall(NamedTuple):
    """One scan, whose state `h` is float32 even where `b` has 16 bits."""

    kind: str  # a key of `SCANS`
    batch_first: bool  # `a`, `b`, the masks, the output and their gradients are [B, T, ...] instead
    a: Tensor  # [T, B, C * W] in b's dtype; if fixed, [W] in h's dtype; if weights, [C * W, W]
    b: Tensor  # [T, B, W]
    h: Tensor  # [B, W]
    done: Tensor | None = None  # [T, B], bool: the state is zero after this step
    reset: Tensor | None = None  # [T, B], bool: the state is zero before this step


class Saved(NamedTuple):
    """What forward keeps for backward, whose call has no masks. None is not kept."""

    # [T, B, W]: every h. It is the output itself, or float32 in a gated scan. A kernel that makes
    # the sums keeps them here too, in as many more such arrays as it has coefficients.
    states: Tensor | None
    closed: Tensor | None  # [T + 1, B], bool: as `boundaries.py` describes


class ScanLauncher(Protocol):
    """Launches one kernel for each pass, on contiguous tensors that agree with its job."""

    def forward(self, call: ScanCall, saved: Saved, out: Tensor, h_n: Tensor) -> None:
        """Fills `saved`, the output and the final state."""

    def backward(
        self,
        call: ScanCall,
        saved: Saved,
        grad_out: Tensor,
        grad_h_n: Tensor | None,
        *grads: Tensor,
    ) -> None:
        """Fills the gradients of `a`, `b` and `h`. A fixed `a` gets a sum for each row, [B, W]."""


def scan_job(
    kind: str,
    steps: int,
    rows: int,
    width: int,
    device: torch.device,
    dtype: torch.dtype,
    gradients: bool = True,
    batch_first: bool = False,
) -> Job:
    sizes, precision = Sizes(steps, rows, width, width, 0), str(dtype).removeprefix("torch.")
    return Job(kind, batch_first, sizes, device, dtype, precision, gradients, False)


def resized(job: Job, steps: int, rows: int, width: int) -> Job:
    return scan_job(job.cell, steps, rows, width, job.device, job.dtype, job.gradients)


def strides(job: Job) -> tuple[int, int]:
    """Returns the strides between steps and between rows, in positions."""
    return (1, job.sizes.steps) if job.batch_first else (job.sizes.rows, 1)
