"""Keeps a NaN or an infinity from the environment out of the states, scalers and weights.

In training, the models see 0 in its place. The step is stored with a reward of NaN, by which the
update knows to leave it out.
"""

import math
import warnings

import torch
from torch import Tensor

from fastrnn._rl.flags import Flags
from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.hooks import Observed

KEY = "nonfinite"  # of what `zeroed` found, from acting until recording
SKIPPED_STEP = (
    "the gradients were NaN or infinite by timestep {}, though the environment's data was not. "
    "Such steps are skipped: look for a division, root or logarithm in the models, or lower the "
    "learning rate. This warning is given once"
)


def zeroed(observed: Observed) -> tuple[Observed, Tensor]:
    """Copies, and `[rows, len(observed)]` of where they were not finite."""
    sums = [x.reshape(len(x), -1).sum(1, dtype=torch.float32) for x in observed.values()]
    copies = {name: x.nan_to_num(0, 0, 0) for name, x in observed.items()}
    return copies, ~torch.stack(sums, 1).isfinite()


class Warnings:
    """One for each source."""

    def __init__(self) -> None:
        self._flags: Flags | None = None
        self._given: set[str] = set()

    def is_new(self, source: str) -> bool:
        new = source not in self._given
        self._given.add(source)
        return new

    def mark(self, rewards: Tensor, sample: dict[str, Tensor], timestep: int) -> Tensor:
        """The rewards to store. It takes `KEY` out of the sample."""
        rewards = rewards.float().reshape(-1, 1)
        found = torch.cat([sample.pop(KEY), ~rewards.isfinite()], 1)
        if self._flags is None or self._flags.shape != found.shape:
            self._flags = Flags(found.shape, found.device)
        self._flags.set(found)
        if (flags := self._flags.peek()).any():
            names = ["observations", "privileged states"][: sum(n in sample for n in api.OBSERVED)]
            for source, rows in zip([*names, "rewards"], flags.T, strict=True):
                if rows.any() and self.is_new(source):
                    warnings.warn(
                        f"the {source} of environment {rows.argmax()} were NaN or infinite by "
                        f"timestep {timestep}. Such steps are left out of training, but the "
                        "environment should be mended. This warning is given once",
                        stacklevel=2,
                    )
        return rewards.masked_fill(found.any(1, keepdim=True), math.nan)
