"""Measures the time and the memory of any function."""

import contextlib
import ctypes
import gc
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

_SAMPLES = 5
_Result = TypeVar("_Result")


def wall_seconds(function: Callable[[], object], device: str) -> float:
    """Times one call, until the device has finished it."""
    wait: Callable[[], None] = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - start


def device_seconds(replay: Callable[[], object], seconds: float) -> float:
    """Times a graph's replay by the GPU's own clock, repeating it for about `seconds`."""

    def mean(count: int) -> float:
        event: Any = torch.cuda.Event
        start, end = event(enable_timing=True), event(enable_timing=True)
        replay()  # so that the GPU is busy while the next is launched
        start.record()
        for _ in range(count):
            replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / count

    count = max(1, round(seconds / _SAMPLES / mean(1)))
    return statistics.median(mean(count) for _ in range(_SAMPLES))


def capture(function: Callable[[], _Result]) -> tuple[Callable[[], None], _Result]:
    """Captures a function as a CUDA graph. Returns its replay, and the results that it writes."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    gc.collect()  # an earlier graph that was freed during the capture would break it
    torch.cuda.synchronize()
    # Also around the capture, which does not put the caller's stream back if it fails.
    with torch.cuda.stream(stream):
        function()  # the libraries set up for each new stream
        with torch.cuda.graph(graph, stream=stream):
            results = function()
    return graph.replay, results


@contextlib.contextmanager
def peak_memory(device: str) -> Iterator[list[int]]:
    """Yields a list, which then receives the block's peak memory in bytes above its start.

    On the CPU that is resident memory, so it counts what libraries allocate behind torch's back.
    It needs Linux and glibc, or the list stays empty.
    """
    found: list[int] = []
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield found
        found.append(torch.cuda.max_memory_allocated() - before)
        return
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would serve the call unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except (AttributeError, OSError, TypeError):
        yield found
        return
    before = _high_water_mark()
    yield found
    found.append(_high_water_mark() - before)


@contextlib.contextmanager
def small_pages() -> Iterator[None]:
    """On Linux, keeps huge pages from rounding resident memory up by megabytes."""
    set_thp_disable = 41
    control = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *arguments: None
    control(set_thp_disable, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    try:
        yield
    finally:
        control(set_thp_disable, *map(ctypes.c_ulong, (0, 0, 0, 0)))


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
