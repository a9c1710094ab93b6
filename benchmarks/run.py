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
from pathlib import Path
from typing import Any

import torch

from benchmarks import machine, saved
from benchmarks.arms import ARMS
from benchmarks.calls import PRECISIONS
from benchmarks.jobs import PARTS, ROOT, SHARES, SITE, Job, jobs
from benchmarks.workloads import ODD, TINY, WORKLOADS, named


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


def read_rows(path: Path) -> dict[str, list[dict[str, Any]]]:
    """By part, every result that a job finished writing, even if it hung later."""
    parts: dict[str, list[dict[str, Any]]] = {"timings": []}
    for line in path.read_text().split("\n")[:-1] if path.exists() else []:
        row = json.loads(line)
        parts.setdefault(row.pop("part"), []).append(row)
    return parts


def workload(name: str) -> str:
    try:
        named(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from error
    return name


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses without a GPU")
    add("--stages", nargs="+", choices=SHARES, default=list(SHARES))
    add("--workloads", nargs="+", type=workload, help="such as sac, or LSTM,B=64,T=16,I=32,H=128")
    add("--parts", nargs="+", choices=PARTS, help="default: all, or timings with --workloads")
    add("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    add("--precisions", nargs="+", choices=PRECISIONS, help="default: all on a GPU, else float32")
    add("--threads", nargs="+", type=int, help="default: 1 and 2 on the CPU")
    add("--seconds-per-arm", type=float, help="to time each for: 0.2, or 1.5 on the CPU")
    add("--shape-limit", type=float, help="seconds for one shape: 90, or 300 on the CPU")
    add("--limit", type=float, help="seconds for everything: 570, or 3600 on the CPU")
    add("--out", type=Path, default=ROOT / "runs" / time.strftime("benchmark-%Y%m%d-%H%M%S"))
    given = parser.parse_args(arguments)
    parser.set_defaults(
        workloads=[*WORKLOADS, *ODD, *TINY], parts=["timings"] if given.workloads else PARTS
    )
    if given.device == "cuda":
        parser.set_defaults(shape_limit=90, limit=570, seconds_per_arm=0.2)
        parser.set_defaults(threads=[1], precisions=list(PRECISIONS))
    else:
        parser.set_defaults(shape_limit=300, limit=3600, seconds_per_arm=1.5)
        parser.set_defaults(threads=[1, 2], precisions=["float32"])
        if set(given.precisions or ()) - {"float32"}:
            parser.error("the CPU is measured in float32 alone")
    return parser.parse_args(arguments)


def deadlines(stages: list[str], limit: float) -> dict[str, float]:
    """When each stage must have ended, so that a slow one leaves the later ones their share."""
    shares = {stage: share for stage, share in SHARES.items() if stage in stages}
    ends = itertools.accumulate(shares.values())
    return {s: limit * end / sum(shares.values()) for s, end in zip(shares, ends, strict=True)}


def main(arguments: list[str] | None = None) -> int:
    start = time.monotonic()
    options = parse(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU here; --device cpu rehearses without one")
    options.out.mkdir(parents=True, exist_ok=True)
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")]), str(SITE)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    if options.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    results: dict[str, Any] = {"machine": None, "jobs": {}, "timings": []}

    with tempfile.TemporaryDirectory() as folder:
        options.rows = Path(folder, "rows.jsonl")
        for stage, deadline in deadlines(options.stages, options.limit).items():
            for job in jobs(stage, options):
                began = time.monotonic()
                seconds = min(job.seconds, start + deadline - began)
                outcome = execute(job, seconds, options.out / "log.txt", environment)
                print(f"{job.name}: {outcome} ({time.monotonic() - began:.0f} s)", flush=True)
                results["jobs"][job.name] = outcome
                results["machine"] = machine.describe(options.device, [*paths, *sys.path])
                results |= read_rows(options.rows)
                (options.out / "results.json").write_text(saved.dumps(results))
                (options.out / "table.md").write_text(saved.summary(results) + "\n", "utf-8")
    print(f"\n{saved.summary(results)}\n\nresults and log in {options.out}")
    return int(any(outcome != "ok" for outcome in results["jobs"].values()))


if __name__ == "__main__":
    sys.exit(main())
