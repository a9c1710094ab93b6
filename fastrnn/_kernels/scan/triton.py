"""The Triton scans of `triton/kernels/scan.py`."""

from typing import Any

import torch
from torch import Tensor

from fastrnn._kernels import gpu
from fastrnn._kernels.contract import Job
from fastrnn._kernels.scan.contract import SCANS, Saved, ScanCall, resized, strides
from fastrnn._kernels.triton.kernels.scan import scan_backward, scan_forward

_STEPS, _GATED_STEPS = 8, 4  # in a tile; more would spill registers
_WARPS = 2
_BLOCK = 32 * _WARPS  # a unit for each thread, which then holds all of a tile's steps
# Left to choose, ptxas spills a few registers to fit one more block on a multiprocessor.
_OPTIONS = {"num_warps": _WARPS, "maxnreg": 255}


def routes_for(job: Job) -> list["_Tiles"]:
    return [] if SCANS[job.cell].projects else [_Tiles()]


class _Tiles:
    name = "tiles"

    def check_job(self, job: Job) -> Job:
        """No size or alignment is compiled in. These give whole tiles, and then a ragged one."""
        return resized(job, steps=_STEPS + 3, rows=3, width=14)

    def prepare(self, job: Job) -> "_Launcher":
        return _Launcher(job)


class _Launcher:
    """Passes another array of the same dtype for one that is absent, so one kernel serves all."""

    def __init__(self, job: Job) -> None:
        steps, rows, _, width, _ = job.sizes
        self._kind = kind = SCANS[job.cell]
        self._grid = (gpu.ceil_div(rows * width // (2 if kind.complex else 1), _BLOCK),)
        self._sizes = steps, rows, width, *strides(job)
        tile = _GATED_STEPS if kind.gated else _STEPS
        self._constants = kind.complex, kind.fixed, kind.gated, tile, _BLOCK

    def forward(self, call: ScanCall, saved: Saved, out: Tensor, h_n: Tensor) -> None:
        masks = saved.closed, call.done, call.reset
        bytes_ = [(h_n if mask is None else mask).view(torch.uint8) for mask in masks]
        save, has_done, has_reset = (int(mask is not None) for mask in masks)
        states = saved.states if save else h_n if self._kind.gated else out
        self._launch(scan_forward, call, states, *bytes_, out, h_n, has_done, has_reset, save)

    def backward(
        self,
        call: ScanCall,
        saved: Saved,
        grad_out: Tensor,
        grad_h_n: Tensor | None,
        *grads: Tensor,
    ) -> None:
        assert saved.closed is not None
        arrays = saved.states, saved.closed.view(torch.uint8), grad_out
        later = call.h if grad_h_n is None else grad_h_n
        self._launch(scan_backward, call, *arrays, later, *grads, int(grad_h_n is not None))

    def _launch(self, kernel: Any, call: ScanCall, *rest: Any) -> None:
        gpu.ensure_context(call.b)
        with torch.cuda.device_of(call.b):
            arguments = call.a, call.b, call.h, *rest, *self._sizes, *self._constants
            kernel[self._grid](*arguments, **_OPTIONS)
