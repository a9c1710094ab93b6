"""Compares a replay with an eager call from the same state, and undoes both.

Both skip the host's actions, such as an all-reduce, so each rank may compare at any time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrnn._rl.graphs import cuda, host
from fastrnn._rl.graphs.recording import Returned
from fastrnn._rl.graphs.snapshot import Snapshot, to_host

# Relative to how far a call moves a tensor. It is loose because some of torch's kernels sum in no
# fixed order, and Adam magnifies the last bits of a small gradient. A faulty replay is far off.
_TOLERANCE = 1e-2
_ROUNDING = 1e-6


class Comparison:
    def __init__(self, written: list[Tensor], device: torch.device) -> None:
        self._written, self._before = written, Snapshot(device, written)

    def outcome(self, run: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Calls `run`, copies what it wrote and returned to the host, and then undoes the call."""
        try:
            returned = run()
            return [to_host(tensor) for tensor in self._written + returned]
        finally:
            self._before.restore()

    def eager_outcome(self, call: Callable[[], Any]) -> list[Tensor]:
        def run() -> list[Tensor]:
            with host.handled_by(lambda action: None), cuda.forbidding_sync():
                return Returned(call()).tensors

        return self.outcome(run)

    def agree(self, found: list[Tensor], expected: list[Tensor]) -> bool:
        starts = self._before.values() + [torch.zeros((), device="cpu")] * len(expected)
        return len(found) == len(expected) and all(map(_agree, found, expected, starts))


def _agree(found: Tensor, expected: Tensor, start: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    a, b, start = (t.double().nan_to_num(0, 0, 0) for t in (found, expected, start))
    return bool((a - b).norm() <= _TOLERANCE * (b - start).norm() + _ROUNDING * b.norm())
