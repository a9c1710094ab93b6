"""The stream that captures, and the capture itself."""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from fastrnn import _torch_private
from fastrnn._rl.graphs import workspaces
from fastrnn._rl.graphs.host import NotCapturable

_WAITED = "called a synchronizing"  # in torch's warning


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # torch reuses 32 streams of each priority. Few programs use this priority, so few share it.
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """Runs the block on the capturing stream, after the caller's work and before what follows.

    Eager calls warm up on it too: cuBLAS keeps a workspace for each stream, and a weight's gradient
    stays with the stream of its first use for as long as a model holds on to any result.
    """
    own, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(own)
    try:
        with torch.cuda.stream(side):
            workspaces.claim(device)
            yield
    finally:
        own.wait_stream(side)


@contextlib.contextmanager
def forbidding_sync() -> Iterator[None]:
    """Raises after the block if this thread waited for the device, even deep inside an op.

    A capture would find that too, but an aborted capture leaves torch in a bad state. This listens
    for warnings, because torch's "error" mode applies to the whole process and could raise in
    another thread.
    """
    mode, show = torch.cuda.get_sync_debug_mode(), warnings.showwarning
    thread, places = threading.get_ident(), list[str]()

    def hear(message: Any, category: Any, filename: str, line: int, *rest: Any) -> None:
        if _WAITED not in str(message):
            show(message, category, filename, line, *rest)
        elif threading.get_ident() == thread:
            places.append(f"{filename}:{line}")

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", f".*{_WAITED}")
        warnings.showwarning = hear  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if places:
        raise NotCapturable(f"it waits for the device at {places[0]}")


class Capture:
    """Captures the current stream's work into `graphs`, with their memory in `pool`."""

    def __init__(self, pool: Any, device: torch.device) -> None:
        self.graphs: list[Any] = []
        self._pool, self._device = pool, device

    def __enter__(self) -> "Capture":
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # a capture cannot reclaim the memory of warm-up or old graphs
        with contextlib.ExitStack() as stack:
            if gc.isenabled():
                gc.disable()  # freeing an old graph would spoil the capture
                stack.callback(gc.enable)
            # In torch 2.14, dropping a graph frees its stream's workspaces, wherever they lie.
            _capture_nothing(self._device)
            workspaces.check(self._device)
            self.graphs.append(_begin(self._pool))
            self._restoring = stack.pop_all()
        return self

    def cut(self) -> None:
        self.graphs[-1].capture_end()
        self.graphs.append(_begin(self._pool))

    def __exit__(self, *failure: object) -> None:
        try:
            self.graphs[-1].capture_end()
        except RuntimeError:
            self._recover()
            if failure[0] is None:
                raise
        finally:
            self._restoring.close()

    def _recover(self) -> None:
        """Resets torch's allocator and random generator after a failed capture."""
        device = torch.cuda.current_device()
        with contextlib.suppress(RuntimeError):
            _torch_private.end_allocating_to_pool(device, self._pool)  # raises if there is no need
            _torch_private.release_pool(device, self._pool)
        with contextlib.suppress(RuntimeError):
            _capture_nothing(self._device)


def _begin(pool: Any) -> Any:
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as a simulator's, may go on using the GPU.
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    return graph


def _capture_nothing(device: torch.device) -> None:
    graph = _begin(torch.cuda.graph_pool_handle())
    try:
        torch.zeros(1, device=device)  # torch warns of a graph with no op at all
    finally:
        graph.capture_end()
