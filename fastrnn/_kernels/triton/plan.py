"""Describes the card and the arrays, for choosing launch settings.

The settings follow fixed rules, because autotuning would break graph capture and results would not
repeat. Every setting fits the 99 KiB of shared memory that an RTX card gives a block, except where
`has_large_shared_memory` allows more.
"""

from typing import Any, NamedTuple

import torch

from fastrnn._kernels.contract import Job
from fastrnn._kernels.gpu import ceil_div

PADDING = 64  # of the packed weights: a multiple of each streamed tile's units and depth


class Loop(NamedTuple):
    """How to launch a time loop in one direction."""

    kernel: Any
    grid: tuple[int, int]
    settings: dict[str, int]
    spans: list[tuple[int, ...]]  # for each launch, a streamed kernel's `begin`, `end` and `depth`


def has_large_shared_memory(device: torch.device) -> bool:
    """Recognises an A100 (163 KiB a block) and an H100 (227 KiB)."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in ((8, 0), (9, 0))


def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1  # the interpreter runs one program at a time
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def uses_tensor_cores(job: Job) -> bool:
    return job.precision != "float32"


def run_time_sizes(job: Job) -> tuple[int, int, int, int]:
    """Returns T and B, then the strides between steps and between rows, in positions."""
    steps, rows = job.sizes[:2]
    return (steps, rows, 1, steps) if job.batch_first else (steps, rows, rows, 1)


def padded(columns: int) -> int:
    return ceil_div(columns, PADDING) * PADDING
