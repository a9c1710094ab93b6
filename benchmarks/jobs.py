"""The stages of `benchmarks.run` and their commands, the most wanted first."""

import argparse
import functools
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.arms import GPU_ARMS
from benchmarks.frameworks import workloads as frameworks
from benchmarks.headline import AGENT_ARMS
from benchmarks.tables import on
from benchmarks.workloads import SWEPT
from fastrnn._bench.calls import PRECISIONS

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".wheels"  # filled by `make wheels`
SITE = ROOT / "build" / "site"
PARTS = ("timings", "kernels", "first_calls", "scaling", "sweeps")
# torch's kernels have mangled names, and the rest of these are cuBLAS's.
OTHER_KERNELS = "^(_Z|nvjet_|cutlass|ampere_|sm[0-9]+_)"
GPU_FILE = "tests/backends/test_gpu.py"
ROUTES_FILE = "tests/backends/cuda/test_routes.py"
# Parts of the names of the tests that no emulator can stand in for.
GPU_TESTS = ("repeats_bit_for_bit", "graph_replays_with_another_mask", "on_the_current_stream")
SANITIZED = "rounded_operands"
LEARNS = "test_learns_the_pendulum"
PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
_WORKERS = min(os.cpu_count() or 1, 8)  # each holds a CUDA context, and gigabytes on the host
_IN_PARALLEL = ["-n", str(_WORKERS), "--dist", "worksteal"]
_AGENTS = ("sac", "ppo")

Options = argparse.Namespace


class Job(NamedTuple):
    name: str
    seconds: float
    command: list[str]


class Stage(NamedTuple):
    jobs: Callable[[Options], Iterator[Job]]
    share: float  # of the time, as an estimate of its seconds on a GPU
    at_once: int = 1


def jobs(stage: str, options: Options) -> Iterator[Job]:
    return STAGES[stage].jobs(options)


def _install(options: Options) -> Iterator[Job]:
    pip = [PYTHON, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile"]
    # Apart, since the second kind may have been fetched for another Python.
    for kind, for_one_python in (("any Python", False), ("one Python", True)):
        wheels = [w for w in WHEELS.glob("*.whl") if w.match("*-cp*-cp*.whl") == for_one_python]
        if wheels:
            command = [*pip, "--upgrade", "--target", str(SITE), *map(str, wheels)]
            yield Job(f"install the wheels for {kind}", 60, command)
    yield Job("build", 120, [PYTHON, "setup.py", "-q", "build_ext", "--inplace"])


def _parity(options: Options) -> Iterator[Job]:
    """Yields the checks against float64. They time nothing, so they can run side by side."""
    for arm, name in itertools.product(_ours(options), options.main):
        precisions = options.precisions[:1] if arm in GPU_ARMS else options.precisions
        limit = 2 * options.shape_limit
        yield from _measure(
            options, "parity", [name], [arm], precisions=precisions, threads=1, limit=limit
        )


def _headline(options: Options) -> Iterator[Job]:
    """Yields one timing job for each workload, since a fault on a GPU ruins its process."""
    names, ours = options.main, _ours(options)
    arms = [arm for arm in options.arms if arm in ours or arm not in GPU_ARMS]
    apart = {(arm, name) for arm in ours for name in names if _is_risky(options, arm, name)}
    for name in names:
        yield from _measure(options, "timings", [name], [a for a in arms if (a, name) not in apart])
    for arm in ours:
        yield from _measure(options, "timings", [n for n in names if (arm, n) in apart], [arm])


def _is_risky(options: Options, arm: str, name: str) -> bool:
    """Tells whether an arm might crash the others' process, or use up their time compiling."""
    wanted = {"arm": arm, "workload": name, "precision": options.precisions[0]}
    for row in options.results.get("parity", []):
        if wanted.items() <= row.items():
            return not row["error"] <= PRECISIONS[row["precision"]]
    tried = any(job.startswith(f"parity of {name} ({arm},") for job in options.results["jobs"])
    return tried or arm in GPU_ARMS


def _training(options: Options) -> Iterator[Job]:
    rounds = "3" if options.device == "cuda" else "1"  # on a CPU, PPO's take seconds each
    for agent, arm in itertools.product(_AGENTS, AGENT_ARMS):
        flags = ["--workloads", agent, "--arms", arm, "--parts", "timings", "--rounds", rounds]
        yield Job(f"training {agent} ({arm})", options.shape_limit, _trainer(options, *flags))


def _frameworks(options: Options) -> Iterator[Job]:
    rehearsal = options.device == "cpu" and len(options.stages) > 1
    for name in frameworks.WORKLOADS:
        command = [PYTHON, "-m", "benchmarks.frameworks", name, "--device", options.device]
        command += ["--rounds", "1" if rehearsal else "3", "--out", str(options.rows)]
        yield Job(f"adapter, {name}", options.shape_limit, command)


def _kernels(options: Options) -> Iterator[Job]:
    for arm in [arm for arm in ("plain", "fastrnn") if arm in options.arms]:
        safe = [name for name in options.main if not _is_risky(options, arm, name)]
        yield from _measure(options, "kernels", safe, [arm], limit=options.shape_limit)


def _repeats(options: Options) -> Iterator[Job]:
    for backend in ("cuda", "triton"):
        chosen = ["-m", "device", "-k", f"({' or '.join(GPU_TESTS)}) and {backend}"]
        command = [*PYTEST, *_IN_PARALLEL, GPU_FILE, *chosen]
        yield Job(f"repeats, graphs and streams ({backend})", 2 * options.shape_limit, command)


def _benchmarks(options: Options) -> Iterator[Job]:
    gpu, main, job = options.device == "cuda", options.main, functools.partial(_measure, options)
    rest = [name for name in options.workloads if name not in main]
    quick = [arm for arm in options.arms if arm not in GPU_ARMS]
    for threads in options.threads:
        if gpu and threads == options.threads[-1]:
            yield from _headline(options)
            yield from _kernels(options)
        else:
            yield from job("timings", main, quick, threads=threads)
        yield from job("timings", rest, quick, threads=threads)
    for cache in ("empty", "filled") if gpu else ("empty",):
        yield from job("first_calls", main[:1], _ours(options), "--cache", cache)
    for precision in options.precisions[1:]:
        yield from job("timings", main, quick, precisions=[precision])
    if gpu and "torchrl" in options.arms:
        for name in main:  # it tunes itself for each
            yield from job("timings", [name], ["torchrl"])
    yield from job("scaling", main, ["fastrnn"])
    yield from job("sweeps", list(SWEPT), quick)


def _tests(options: Options) -> Iterator[Job]:
    yield Job("check", 5 * options.shape_limit, [PYTHON, "-m", "fastrnn", "check"])
    yield Job("tests", math.inf, [*PYTEST, *_IN_PARALLEL, "-m", "device and not slow"])


def _soaks(options: Options) -> Iterator[Job]:
    for agent in _AGENTS:
        flags = ["--workloads", agent, "--arms", "fastrnn", "--soak", "10000", "--parts", "counts"]
        yield Job(f"soak of {agent}", 3 * options.shape_limit, _trainer(options, *flags))
    if options.device == "cuda":
        yield Job("learning as graphs", math.inf, [*PYTEST, "-m", "device", "-k", LEARNS])


def _sanitizer(options: Options) -> Iterator[Job]:
    tools = ("memcheck", "racecheck") if options.device == "cuda" else ()
    for tool, backend in itertools.product(tools, ("cuda", "triton")):
        # torch's allocator would hide an overrun inside its own blocks.
        command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool]
        command += ["--error-exitcode", "1", "--kernel-name-exclude", f"regex={OTHER_KERNELS}"]
        command += [
            *PYTEST,
            GPU_FILE if backend == "triton" else ROUTES_FILE,
            "-k",
            f"{SANITIZED} and tf32 and {backend}",
        ]
        yield Job(f"sanitizer {tool}, {backend}", 130, command)


def _ours(options: Options) -> list[str]:
    usable = ("fastrnn", "fastrnn_triton") if options.device == "cuda" else ("fastrnn",)
    return [arm for arm in usable if arm in options.arms]


def _trainer(options: Options, *flags: str) -> list[str]:
    command = [PYTHON, "-m", "benchmarks.training", "--device", options.device, *flags]
    return [*command, "--threads", str(options.threads[-1]), "--out", str(options.out.resolve())]


def _measure(
    options: Options,
    part: str,
    names: list[str],
    arms: list[str],
    *flags: str,
    precisions: Sequence[str] = (),
    threads: int = 0,
    limit: float = 0,
) -> Iterator[Job]:
    """Yields a job of `benchmarks.layers`: by default, in the first precision and most threads."""
    if not (names and arms and part in ("parity", *options.parts)):
        return
    precisions, threads = precisions or options.precisions[:1], threads or options.threads[-1]
    what = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
    setting = [*arms[: len(arms) == 1], *precisions, on(threads), " ".join(flags)]
    command = [PYTHON, "-m", "benchmarks.layers", part, "--workloads", *names, "--arms", *arms]
    command += ["--device", options.device, "--precision", *precisions, "--threads", str(threads)]
    command += ["--seconds", str(options.seconds_per_arm), "--out", str(options.rows), *flags]
    title = f"{part} of {what} ({', '.join(filter(None, setting))})"
    yield Job(title, limit or options.shape_limit * len(names), command)


STAGES = {
    "install": Stage(_install, 40),
    "parity": Stage(_parity, 80, at_once=_WORKERS),
    "headline": Stage(_headline, 140),
    "training": Stage(_training, 120),
    "frameworks": Stage(_frameworks, 80),
    # These two mostly use time that the earlier stages leave.
    "kernels": Stage(_kernels, 10),
    "repeats": Stage(_repeats, 10),
    "tests": Stage(_tests, 420),
    "benchmarks": Stage(_benchmarks, 420),
    "soaks": Stage(_soaks, 240),
    "sanitizer": Stage(_sanitizer, 420),
}
FIRST_CALL = tuple(STAGES)[:7]  # each of the others fills a call of its own
