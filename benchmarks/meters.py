"""Measures the time and the memory of any function."""

import contextlib
import ctypes
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch


def wall_seconds(function: Callable[[], object], device: str) -> float:
    """Until the device has finished too."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - start


def kernel_seconds(function: Callable[[], object], calls: int = 3) -> float | None:
    """A call's GPU kernels and copies, without the gaps. None if the profiler cannot see them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            wall_seconds(function, "cuda")
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.time_range.elapsed_us() for event in events) / calls / 1e6 or None


def graphed(function: Callable[[], object]) -> Callable[[], None]:
    """Captures a function that has been called before, and returns its replay."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()  # the libraries set up for each new stream
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph.replay


@contextlib.contextmanager
def peak_memory(device: str) -> Iterator[list[int]]:
    """Leaves in the list the most bytes that were in use beyond those at the start.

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
