"""Compares a replay with an eager call from the same state, and undoes both.

Nothing runs on the host in between, so each process of a group may do this when it likes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrnn._rl.graphs import cuda, host
from fastrnn._rl.graphs.recording import Returned
from fastrnn._rl.graphs.snapshot import Snapshot, to_host

# Of what a call changes in a tensor. Some of torch's kernels sum in no fixed order, and Adam makes
# much of a small gradient's last bits; a faulty replay is wrong in the first.
_TOLERANCE = 1e-2
_ROUNDING = 1e-6


class Comparison:
    def __init__(self, written: list[Tensor], device: torch.device) -> None:
        self._written, self._before = written, Snapshot(device, written)

    def outcome(self, run: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Copies to the host what `run` writes and returns, and undoes it."""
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
