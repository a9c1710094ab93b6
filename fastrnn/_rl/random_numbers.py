"""The global random numbers of Python, NumPy and torch."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def seed(number: int) -> None:
    """Seeds the three generators of the CPU."""
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)


@contextlib.contextmanager
def restored(device: torch.device) -> Iterator[None]:
    """Puts the generators back after the block, with that of the device."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
