"""Keeps a NaN or an infinity from the environment out of the states, scalers and weights.

The models see 0 in its place. In training, the step is stored with a reward of NaN, which tells the
update to leave it out. A number that is too large to compute with counts as infinite.
"""

import math
import warnings

import torch
from torch import Tensor

from fastrnn._rl.flags import Flags
from fastrnn._rl.returns import LARGEST_REWARD
from fastrnn.skrl._compat import api
from fastrnn.skrl._compat.hooks import Observed

LARGEST_OBSERVATION = 1e18  # float32 holds its square
KEY = "nonfinite"  # of what `zeroed` found, from acting until recording
SKIPPED_STEP = (
    "the gradients were NaN or infinite by timestep {}, though the environment's data was not. "
    "Such steps are skipped: look for a division, root or logarithm in the models, or lower the "
    "learning rate. This warning is given once"
)


def zeroed(observed: Observed) -> tuple[Observed, Tensor]:
    """Returns copies with 0 for each bad number, and flags `[num_envs, len(observed)]` of those."""
    copies, sums = {}, []
    for name, x in observed.items():
        sizes = x.float().abs()
        copies[name] = torch.where(sizes < LARGEST_OBSERVATION, x, x.new_zeros(()))
        sums.append(sizes.reshape(len(x), -1).sum(1))
    return copies, ~(torch.stack(sums, 1) < LARGEST_OBSERVATION)


class Warnings:
    """Warns once for each source of bad numbers."""

    def __init__(self) -> None:
        self._flags: Flags | None = None
        self._given: set[str] = set()

    def is_new(self, source: str) -> bool:
        new = source not in self._given
        self._given.add(source)
        return new

    def mark(self, rewards: Tensor, sample: dict[str, Tensor], timestep: int) -> Tensor:
        """Returns the rewards to store, NaN at each bad step. Takes `KEY` out of the sample."""
        rewards = rewards.float().reshape(-1, 1)
        found = torch.cat([sample.pop(KEY), ~(rewards.abs() < LARGEST_REWARD)], 1)
        if self._flags is None or self._flags.shape != found.shape:
            self._flags = Flags(found.shape, found.device)
        self._flags.set(found)
        if (flags := self._flags.peek()).any():
            names = ["observations", "privileged states"][: sum(n in sample for n in api.OBSERVED)]
            for source, rows in zip([*names, "rewards"], flags.T, strict=True):
                if rows.any() and self.is_new(source):
                    warnings.warn(
                        f"the {source} of environment {rows.argmax()} were NaN or infinite by "
                        f"timestep {timestep}; a reward of {LARGEST_REWARD:g} or an observation of "
                        f"{LARGEST_OBSERVATION:g} counts as infinite. Such steps are left out of "
                        "training, but the environment should be mended. This warning is given "
                        "once",
                        stacklevel=2,
                    )
        return rewards.masked_fill(found.any(1, keepdim=True), math.nan)
