"""Tests, then benchmarks, on a machine that may have no network: `python -m benchmarks.run`.

Every job is a process of its own under a time limit, and results are written after each, so one
failure costs nothing else. Writes results.json, table.md and log.txt.
"""

import argparse
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import machine, report
from benchmarks.arms import ARMS
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".wheels"  # filled by `make wheels`
SITE = ROOT / "build" / "site"
STAGES = ("install", "tests", "sanitizer", "benchmarks")
OUR_KERNELS = "^(persistent|fused|library|resident|streamed)_|^project|^reduce_positions"
PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


class Job(NamedTuple):
    name: str
    seconds: float
    command: list[str]


def jobs(stage: str, options: argparse.Namespace) -> Iterator[Job]:
    gpu = options.device == "cuda"
    hurried = gpu and "benchmarks" in options.stages  # half of the time is kept for them
    if stage == "install":
        pip = [PYTHON, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile"]
        # Apart, since compiled wheels may be for another Python, and only TorchRL needs them.
        for kind in ("plain", "compiled"):
            wheels = [
                str(w) for w in WHEELS.glob("*.whl") if w.match("*-any.whl") == (kind == "plain")
            ]
            if wheels:
                command = [*pip, "--upgrade", "--target", str(SITE), *wheels]
                yield Job(f"install {kind} wheels", 60, command)
        yield Job("build", 90, [PYTHON, "setup.py", "-q", "build_ext", "--inplace"])
    elif stage == "tests":
        workers = ["-n", str(min(os.cpu_count() or 1, 12))]
        command = [*PYTEST, *workers, "-m", "device and not slow", "--dist", "worksteal"]
        yield Job("tests", 170 if hurried else options.limit, command)
    elif stage == "benchmarks":
        for threads in options.threads or ([1] if gpu else [1, 2]):
            for name in options.workloads:
                if gpu or not WORKLOADS[name].gpu_only:
                    arms = [
                        f"benchmarks/test_layers.py::test_layer[{name}-{arm}]"
                        for arm in options.arms
                    ]
                    flags = ["--device", options.device, "--threads", str(threads)]
                    flags += ["--benchmark-max-time", str(options.seconds_per_arm)]
                    yield Job(
                        f"benchmark {name}, {threads} thread(s)",
                        options.shape_limit,
                        [*PYTEST, *arms, *flags],
                    )
    elif gpu:
        for backend, tool in itertools.product(("cuda", "triton"), ("memcheck", "racecheck")):
            # torch's allocator would hide an overrun inside its own blocks.
            command = [
                "env",
                "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
                "compute-sanitizer",
                "--tool",
                tool,
            ]
            command += ["--error-exitcode", "1", "--kernel-name", f"regex={OUR_KERNELS}", *PYTEST]
            command += [
                "tests/backends/test_gpu.py",
                "-k",
                f"rounded_operands and tf32 and {backend}",
            ]
            yield Job(f"sanitizer {tool}, {backend}", 30 if hurried else 130, command)


def execute(job: Job, seconds: float, log: Path, environment: dict[str, str]) -> str:
    if seconds <= 0:
        return "not run: out of time"
    with log.open("a") as file:
        print(f"\n===== {job.name}", file=file, flush=True)
        try:
            process = subprocess.Popen(
                job.command,
                cwd=ROOT,
                env=environment,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        except OSError as error:
            return f"failed: {error}"
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"timed out after {seconds:.0f} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
                process.wait()
    return f"failed with status {code}" if code else "ok"


def read_timings(path: Path) -> list[dict[str, Any]]:
    """One JSON line for each arm that finished, even if a later one hung."""
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses without a GPU")
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    add("--threads", nargs="+", type=int, help="default: 1 and 2 on the CPU")
    add(
        "--seconds-per-arm", type=float, default=1.0, help="to time each for, at five calls or more"
    )
    add("--shape-limit", type=float, help="seconds for one shape: 90, or 300 on the CPU")
    add("--limit", type=float, help="seconds for everything: 570, or 3600 on the CPU")
    add("--out", type=Path, default=ROOT / "runs" / time.strftime("benchmark-%Y%m%d-%H%M%S"))
    if parser.parse_args(arguments).device == "cuda":
        parser.set_defaults(shape_limit=90, limit=570)
    else:
        parser.set_defaults(shape_limit=300, limit=3600)
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    start = time.monotonic()
    options = parse(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU here; --device cpu rehearses without one")
    options.out.mkdir(parents=True, exist_ok=True)
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")]), str(SITE)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    environment.pop("PYTEST_XDIST_WORKER", None)  # pytest-benchmark would time nothing
    if options.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    results: dict[str, Any] = {"machine": None, "jobs": {}, "timings": []}

    with tempfile.TemporaryDirectory() as folder:
        timings = Path(folder, "timings.jsonl")
        environment["FASTRNN_TIMINGS"] = str(timings)
        for job in (
            job for stage in STAGES if stage in options.stages for job in jobs(stage, options)
        ):
            began = time.monotonic()
            seconds = min(job.seconds, start + options.limit - began)
            outcome = results["jobs"][job.name] = execute(
                job, seconds, options.out / "log.txt", environment
            )
            print(f"{job.name}: {outcome} ({time.monotonic() - began:.0f} s)", flush=True)
            results |= {
                "machine": machine.describe(options.device, [*paths, *sys.path]),
                "timings": read_timings(timings),
            }
            (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
            (options.out / "table.md").write_text(report.table(results["timings"]) + "\n")
    print(f"\n{report.table(results['timings'])}\n\nresults and log in {options.out}")
    return int(any(outcome != "ok" for outcome in results["jobs"].values()))


if __name__ == "__main__":
    sys.exit(main())
