"""Lets agents take their graphed path on the CPU, with another class for `torch.cuda.CUDAGraph`."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

from fastrnn._rl.graphs import cuda, workspaces


class IdleGraph:
    """A graph whose capture runs the work once, and whose replays do nothing."""

    def capture_begin(self, pool: object, capture_error_mode: str) -> None: ...

    def capture_end(self) -> None: ...

    def replay(self) -> None: ...


@contextlib.contextmanager
def installed() -> Iterator[None]:
    nothing = {
        name: lambda *_: contextlib.nullcontext() for name in ("on_side_stream", "forbidding_sync")
    }
    theirs = {
        "CUDAGraph": IdleGraph,
        "graph_pool_handle": object,
        "synchronize": lambda device: None,
        "get_rng_state": lambda device: torch.get_rng_state(),
        "set_rng_state": lambda state, device: torch.set_rng_state(state),
    }
    with (
        mock.patch.multiple(cuda, serves=lambda device: True, **nothing),
        mock.patch.object(workspaces, "check"),
        mock.patch.multiple(torch.cuda, **theirs),
    ):
        yield
