"""All that graphs ask of `torch.cuda`."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from fastrnn.skrl._graphs.host import Obstacle


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """On the stream that captures, in order with the caller's.

    Eager calls warm up on it too: cuBLAS keeps a workspace for each stream, and a weight's gradient
    stays with the stream of its first use for as long as a model holds on to any result.
    """
    own, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(own)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        own.wait_stream(side)


@contextlib.contextmanager
def never_waiting() -> Iterator[None]:
    """Raises afterwards if the host has waited for the device, even deep inside an op.

    The mode is the whole process's, so "error" could raise in another thread.
    """
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for warning in caught:
        if "called a synchronizing" in str(warning.message):
            raise Obstacle(f"it waits for the device at {warning.filename}:{warning.lineno}")


class Capture:
    """Captures the current stream's work into `graphs`, which share their memory."""

    def __init__(self, device: torch.device) -> None:
        self.graphs: list[Any] = []
        self._device = device

    def __enter__(self) -> "Capture":
        # Freeing an old graph would spoil the capture, so none may be collected during it.
        self._collecting = gc.isenabled()
        gc.collect()
        torch.cuda.synchronize(self._device)
        self._pool = torch.cuda.graph_pool_handle()
        self._begin()
        gc.disable()
        return self

    def cut(self) -> None:
        self.graphs[-1].capture_end()
        self._begin()

    def __exit__(self, *failure: object) -> None:
        try:
            self.graphs[-1].capture_end()
        except RuntimeError:
            # The random generator is left waiting for the end of a capture: give it one.
            with contextlib.suppress(RuntimeError):
                self._pool = torch.cuda.graph_pool_handle()
                self._begin()
                torch.zeros(1, device=self._device)
                self.graphs[-1].capture_end()
            if failure[0] is None:
                raise
        finally:
            if self._collecting:
                gc.enable()

    def _begin(self) -> None:
        self.graphs.append(torch.cuda.CUDAGraph())
        # Other threads, such as a simulator's, may go on using the GPU.
        self.graphs[-1].capture_begin(pool=self._pool, capture_error_mode="thread_local")
