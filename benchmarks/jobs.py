"""The commands of each stage of `benchmarks.run`, the most wanted first."""

import argparse
import functools
import itertools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.arms import GPU_ARMS
from benchmarks.tables import on
from benchmarks.workloads import SWEPT, WORKLOADS, named

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".wheels"  # filled by `make wheels`
SITE = ROOT / "build" / "site"
# The stages in order, with their estimated shares of a GPU's 570 seconds.
SHARES = {"install": 70, "tests": 130, "benchmarks": 190, "training": 130, "sanitizer": 50}
PARTS = ("timings", "first_calls", "scaling", "sweeps")
OUR_KERNELS = "^(persistent|fused|library|resident|streamed)_|^project|^reduce_positions"
_LEARNS = "test_learns_the_pendulum"
PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


class Job(NamedTuple):
    name: str
    seconds: float
    command: list[str]


def jobs(stage: str, options: argparse.Namespace) -> Iterator[Job]:
    if stage == "install":
        yield from _install()
    elif stage == "tests":
        workers = ["-n", str(min(os.cpu_count() or 1, 12)), "--dist", "worksteal"]
        yield Job("tests", math.inf, [*PYTEST, *workers, "-m", "device and not slow"])
    elif stage == "benchmarks":
        yield from _benchmarks(options)
    elif stage == "training":
        flags = ["--device", options.device, "--out", str(options.out.resolve())]
        command = [PYTHON, "-m", "benchmarks.training", *flags, "--soak", "10000", "--threads"]
        yield Job("training", math.inf, [*command, *map(str, options.threads)])
        if options.device == "cuda":
            yield Job("learning as graphs", math.inf, [*PYTEST, "-m", "device", "-k", _LEARNS])
    elif options.device == "cuda":
        yield from _sanitizer()


def _install() -> Iterator[Job]:
    pip = [PYTHON, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile"]
    # Apart, since compiled wheels may be for another Python, and only TorchRL needs them.
    for kind in ("plain", "compiled"):
        wheels = [str(w) for w in WHEELS.glob("*.whl") if w.match("*-any.whl") == (kind == "plain")]
        if wheels:
            command = [*pip, "--upgrade", "--target", str(SITE), *wheels]
            yield Job(f"install {kind} wheels", 60, command)
    yield Job("build", 90, [PYTHON, "setup.py", "-q", "build_ext", "--inplace"])


def _benchmarks(options: argparse.Namespace) -> Iterator[Job]:
    gpu, (usual, *others) = options.device == "cuda", options.precisions
    names = [name for name in options.workloads if gpu or not named(name).gpu_only]
    main = [name for name in names if name in WORKLOADS]
    rest = [name for name in names if name not in WORKLOADS]
    # The arms in Triton compile for every shape, so they wait until the others are measured.
    quick = [arm for arm in options.arms if arm not in GPU_ARMS]
    slow = [arm for arm in options.arms if arm in GPU_ARMS and gpu]
    ours = [arm for arm in quick + slow if arm.startswith("fastrnn")]
    job = functools.partial(_measure, options, precision=usual, threads=options.threads[-1])

    for threads in options.threads:
        # A fault on a GPU ruins its process, so there each workload has its own.
        for group in [[name] for name in main] if gpu else [main]:
            yield from job("timings", group, quick, threads=threads)
        yield from job("timings", rest, quick, threads=threads)
    for cache in ("empty", "filled") if gpu else ("empty",):
        yield from job("first_calls", names[:1], ours, "--cache", cache)
    for arm in slow:
        yield from job("timings", main or rest, [arm])
    for precision in others:
        yield from job("timings", main or rest, quick, precision=precision)
    yield from job("scaling", main or rest, ["fastrnn"])
    yield from job("sweeps", list(SWEPT), quick)


def _measure(
    options: argparse.Namespace,
    part: str,
    names: list[str],
    arms: list[str],
    *flags: str,
    precision: str,
    threads: int,
) -> Iterator[Job]:
    if not (names and arms and part in options.parts):
        return
    what = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
    setting = [*arms[: len(arms) == 1], precision, on(threads), " ".join(flags)]
    command = [PYTHON, "-m", "benchmarks.layers", part, "--workloads", *names, "--arms", *arms]
    command += ["--device", options.device, "--precision", precision, "--threads", str(threads)]
    command += ["--seconds", str(options.seconds_per_arm), "--out", str(options.rows), *flags]
    title = f"{part} of {what} ({', '.join(filter(None, setting))})"
    yield Job(title, options.shape_limit * len(names), command)


def _sanitizer() -> Iterator[Job]:
    for tool, backend in itertools.product(("memcheck", "racecheck"), ("cuda", "triton")):
        # torch's allocator would hide an overrun inside its own blocks.
        command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool]
        command += ["--error-exitcode", "1", "--kernel-name", f"regex={OUR_KERNELS}", *PYTEST]
        command += ["tests/backends/test_gpu.py", "-k", f"rounded_operands and tf32 and {backend}"]
        yield Job(f"sanitizer {tool}, {backend}", 130, command)
