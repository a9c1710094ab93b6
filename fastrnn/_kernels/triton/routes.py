"""The three routes: what each serves, when it is preferred, its launches and its check job.

The limits in `is_preferred` come from counting instructions and bytes, and not from timing.
"""

import abc

from fastrnn._kernels.contract import HALVES, MANY_ROWS, Job
from fastrnn._kernels.gpu import ceil_div
from fastrnn._kernels.triton import plan
from fastrnn._kernels.triton.kernels import resident, streamed
from fastrnn._kernels.triton.passes import TritonLauncher
from fastrnn._kernels.triton.plan import Loop

_ROWS = 16  # the least that a product's tile may have
# Left to choose, ptxas spills a few registers to fit one more block on a multiprocessor.
_OPTIONS = {"num_stages": 3, "maxnreg": 255}


class Route(abc.ABC):
    name: str
    streams = False  # the state waits in scratch memory between steps

    def serves(self, job: Job) -> bool:
        return True

    def is_preferred(self, job: Job) -> bool:
        """Tells whether this route should be faster than those after it."""
        return True

    @abc.abstractmethod
    def loop(self, job: Job, visits: range) -> Loop:
        """Plans the launches that visit these steps forward, or these boundaries backward."""

    def check_rows(self, job: Job) -> int:
        return MANY_ROWS

    def check_job(self, job: Job) -> Job:
        """Shrinks T and B, which are not compiled in. Three steps leave one in the middle."""
        steps = 1 if job.sizes.steps == 1 else 3
        return job._replace(sizes=job.sizes._replace(steps=steps, rows=self.check_rows(job)))

    def prepare(self, job: Job) -> TritonLauncher:
        steps = job.sizes.steps
        backward = {end == 0: self.loop(job, range(steps, end - 1, -1)) for end in (0, 1)}
        return TritonLauncher(job, self.loop(job, range(steps)), backward, self.streams)


class Resident(Route):
    """One launch for all steps, with the recurrent weights on chip."""

    name = "resident"

    def serves(self, job: Job) -> bool:
        has_room = job.dtype in HALVES and plan.has_large_shared_memory(job.device)
        return plan.uses_tensor_cores(job) and job.sizes.hidden <= (128 if has_room else 64)

    def loop(self, job: Job, visits: range) -> Loop:
        kernel = resident.resident_backward if visits.step < 0 else resident.resident_forward
        units = max(32, 1 << (job.sizes.hidden - 1).bit_length())
        settings = {"BLOCK_ROWS": _ROWS, "BLOCK_UNITS": units, "num_warps": 4 if units == 32 else 8}
        return Loop(kernel, (ceil_div(job.sizes.rows, _ROWS), 1), settings | _OPTIONS, [()])


class Streamed(Route):
    """One launch for all steps. At each step, every program reads all recurrent weights."""

    name, streams = "streamed", True

    def is_preferred(self, job: Job) -> bool:
        """Prefers this route while a step is quicker than a launch, which takes Python about 20 µs.

        Without tensor cores that holds only up to a smaller H. But `stepwise` then helps only if
        the card has idle multiprocessors. In a CUDA graph launches cost less, so `stepwise` may be
        faster.
        """
        steps, rows, _, hidden, _ = job.sizes
        is_fast = plan.uses_tensor_cores(job) or hidden <= 128
        fills_the_card = 2 * ceil_div(rows, _ROWS) > plan.multiprocessors(job.device)
        return steps > 1 and hidden <= 256 and (is_fast or fills_the_card)

    def loop(self, job: Job, visits: range) -> Loop:
        backward = visits.step < 0
        kernel = streamed.streamed_backward if backward else streamed.streamed_forward
        rows, units, depth, warps = self.tile(job, backward)
        settings = {"BLOCK_ROWS": rows, "BLOCK_UNITS": units, "BLOCK_DEPTH": depth}
        settings |= {"num_warps": warps} | _OPTIONS
        # With a third stage these forwards spill: in 16 bits on Triton 3.6, and in tf32 on 3.1.
        if job.dtype in HALVES:
            would_spill = rows == 32 and job.sizes.gates == 3
        else:
            would_spill = job.precision == "tf32" and not _is_aligned(job)
        if would_spill and not backward:
            settings["num_stages"] = 2
        span = min(visits[0], visits[-1]), max(visits[0], visits[-1]) + 1
        whole_depth = job.sizes.hidden * (job.sizes.gates if backward else 1)
        return Loop(kernel, (ceil_div(job.sizes.rows, rows), 1), settings, [(*span, whole_depth)])

    def tile(self, job: Job, backward: bool) -> tuple[int, int, int, int]:
        """Returns the rows, units, depth and warps of a tile.

        Triton puts all warps along the rows, 16 to a warp, unless a tile is wider than it is high.
        """
        if not plan.uses_tensor_cores(job):
            return _ROWS, 32, 16, 8
        # In 16 bits Triton 3.1 and 3.6 spill at a depth of 32, and 3.1 with 8 warps in backward.
        half, aligned = job.dtype in HALVES, _is_aligned(job)
        depth = 64 if half and (aligned or backward) else 32
        return _ROWS, 64, depth, 4 if half and aligned and backward else 8


class Stepwise(Streamed):
    """One launch for each step. The programs split the hidden units as well as the rows."""

    name = "stepwise"
    _FEW_ROWS = 32  # up to here a step takes the smallest tile

    def is_preferred(self, job: Job) -> bool:
        return True

    def check_rows(self, job: Job) -> int:
        return self._FEW_ROWS - 1 if job.sizes.rows <= self._FEW_ROWS else MANY_ROWS

    def loop(self, job: Job, visits: range) -> Loop:
        loop = super().loop(job, visits)
        grid = loop.grid[0], ceil_div(job.sizes.hidden, loop.settings["BLOCK_UNITS"])
        ((_, _, depth),) = loop.spans
        return loop._replace(grid=grid, spans=[(at, at + 1, depth) for at in visits])

    def tile(self, job: Job, backward: bool) -> tuple[int, int, int, int]:
        narrow = _, units, depth, _ = super().tile(job, backward)
        if not plan.uses_tensor_cores(job):
            return narrow
        if job.sizes.rows <= self._FEW_ROWS:
            return _ROWS, 32, 32, 4
        return (32, units, depth, 8) if _is_aligned(job) else narrow


def _is_aligned(job: Job) -> bool:
    """Tells whether H allows wide loads. Narrow ones hold more addresses, so large tiles spill."""
    return job.sizes.hidden % 8 == 0


ROUTES = (Resident(), Streamed(), Stepwise())
