"""Checks and measures on a machine that may have no network: `python -m benchmarks.run`.

Every job is a process with its own time limit, so one failure costs nothing else. After each job,
it rewrites results.json, training.json, table.md and log.txt. It ends by printing the headlines and
any problems. A failed job, a route that was passed over, or a refused graph gives exit status 1.

The default stages:
  install     unpacks .wheels/ into build/site/, and builds the extension
  parity      compares each backend with float64, which also compiles its kernels
  headline    times each workload in tf32, by wall time and by device time
  training    times PPO and SAC: graphed, eager, and skrl's own
  frameworks  times the adapters beside their frameworks
  kernels     lists the longest kernels of cuDNN's and of ours
  repeats     checks bitwise repeats, a graph with another mask, and a side stream

Each of these takes a call of its own, as in `--stages install tests`:
  tests       runs `fastrnn check`, and every test that uses the GPU
  benchmarks  adds odd shapes, first calls, other precisions, TorchRL, growth and sweeps
  soaks       follows the agents' memory for 10,000 iterations, and learns the pendulum
  sanitizer   runs compute-sanitizer's memcheck and racecheck

A baseline is timed only if it agrees with float64 too. Calls reuse their inputs, so small ones stay
in the cache. Beside our bfloat16 the baselines run in float16, for which cuDNN has fast kernels.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import torch

from benchmarks import headline, machine, processes, saved
from benchmarks.arms import ARMS
from benchmarks.jobs import FIRST_CALL, PARTS, ROOT, SITE, STAGES, Job, jobs
from benchmarks.tables import Results
from benchmarks.workloads import ODD, TINY, WORKLOADS, named
from fastrnn._bench.calls import PRECISIONS
from fastrnn._bench.workloads import quick

LIMIT = 480  # seconds: with torch's import and the report, a call ends within 510
# A route that was passed over, a graph that was refused, or an adapter that declined.
_OUR_WARNINGS = re.compile(r"Warning: (fastrnn .*|.* cannot be a CUDA graph: .*)")


class Run:
    """The jobs of one call, and the files that hold what they found."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder = options, options.out
        # Describe the machine first, since a GPU that a job has left hanging may not answer.
        described = machine.describe(options.device, sys.path)
        self.results: Results = {"machine": described, "jobs": {}, "timings": []}
        self.results["warnings"] = []
        options.results = self.results  # a stage's jobs depend on what the earlier ones found
        self.paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")]), str(SITE)]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(self.paths),
            "PATH": os.pathsep.join([os.environ["PATH"], str(SITE / "bin")]),  # for ninja
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "GIT_PYTHON_REFRESH": "quiet",  # or rsl_rl cannot be imported where there is no git
            "FASTRNN_CACHE_DIR": str(ROOT / "build" / "cache"),  # the tests', with no saved routes
        }
        if options.device == "cpu":
            self.environment["CUDA_VISIBLE_DEVICES"] = ""

    def stages(self, start: float) -> None:
        """Runs the stages in order. Jobs that missed their stage's deadline run at the end."""
        options, postponed = self.options, []
        for stage, deadline in deadlines(options.stages, options.limit).items():
            new = [job for job in jobs(stage, options) if job.name not in self.results["jobs"]]
            cut_short = self._execute(new, start + deadline, STAGES[stage].at_once)
            postponed.append((cut_short, STAGES[stage].at_once))
        for cut_short, at_once in postponed:
            if time.monotonic() < start + options.limit:
                self._execute(cut_short, start + options.limit, at_once)

    def report(self) -> str:
        path = self.folder / "training.json"
        training = json.loads(path.read_text()) if path.exists() else {}
        return headline.of(self.results, training, self.options.main)

    def _execute(self, todo: Iterable[Job], deadline: float, at_once: int) -> list[Job]:
        """Returns the jobs that the deadline cut short."""
        cut_short = []
        outcomes = processes.execute(todo, deadline, self.environment, at_once)
        with contextlib.closing(outcomes):
            for outcome in outcomes:
                self._keep(outcome)
                if outcome.cut_short:
                    cut_short.append(outcome.job)
        return cut_short

    def _keep(self, outcome: processes.Outcome) -> None:
        line = f"{outcome.job.name}: {outcome.text} ({outcome.seconds:.0f} s)"
        print(line, flush=True)
        with (self.folder / "log.txt").open("a", encoding="utf-8") as log:
            print(f"===== {line}\n{outcome.output}", file=log)
        self.results["jobs"][outcome.job.name] = outcome.text
        if "pytest" not in outcome.job.command:  # tests provoke them
            known = self.results["warnings"]
            known[:] = dict.fromkeys(known + _OUR_WARNINGS.findall(outcome.output))
        self.results["machine"] |= machine.packages([*self.paths, *sys.path])
        self.results |= saved.read_rows(self.options.rows)
        (self.folder / "results.json").write_text(saved.dumps(self.results))
        text = f"{self.report()}\n\n{saved.summary(self.results)}\n"
        (self.folder / "table.md").write_text(text, "utf-8")


def workload(name: str) -> str:
    try:
        named(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from error
    return name


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses without a GPU")
    add("--stages", nargs="+", choices=STAGES, default=FIRST_CALL, help="default: the first seven")
    add("--workloads", nargs="+", type=workload, help="such as sac, or LSTM,B=64,T=16,I=32,H=128")
    add("--parts", nargs="+", choices=PARTS, help="default: all, or timings with --workloads")
    add("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    add("--precisions", nargs="+", choices=PRECISIONS, help="default: all on a GPU, else float32")
    add("--threads", nargs="+", type=int, help="default: 1 and 2 on the CPU")
    add("--seconds-per-arm", type=float, help="to time each for: 0.2; later stages on the CPU, 1.5")
    add("--shape-limit", type=float, help="seconds for one job: 60; on the CPU 90, or later 300")
    add("--limit", type=float, help=f"seconds for all: {LIMIT}; later stages on the CPU, 3600")
    add("--out", type=Path, default=ROOT / "runs" / time.strftime("benchmark-%Y%m%d-%H%M%S"))
    given = parser.parse_args(arguments)
    parser.set_defaults(
        workloads=[*WORKLOADS, *ODD, *TINY], parts=["timings"] if given.workloads else PARTS
    )
    parser.set_defaults(limit=LIMIT, seconds_per_arm=0.2)
    if given.device == "cuda":
        parser.set_defaults(shape_limit=60, threads=[1], precisions=list(PRECISIONS))
    else:
        parser.set_defaults(shape_limit=90, threads=[1, 2], precisions=["float32"])
        if set(given.stages) - set(FIRST_CALL) or given.stages == ["frameworks"]:
            parser.set_defaults(shape_limit=300, limit=3600, seconds_per_arm=1.5)
        else:
            parser.set_defaults(workloads=quick("cpu"))
        if set(given.precisions or ()) - {"float32"}:
            parser.error("the CPU is measured in float32 alone")
    options = parser.parse_args(arguments)
    if options.device == "cpu":
        options.workloads = [name for name in options.workloads if not named(name).gpu_only]
        if not options.workloads:
            parser.error("expected a workload for the CPU, found only those that need a GPU")
    options.main = [n for n in options.workloads if n not in ODD + TINY] or options.workloads
    return options


def deadlines(stages: list[str], limit: float) -> dict[str, float]:
    """Returns each stage's deadline, so that a slow stage leaves the later ones their share."""
    shares = {name: stage.share for name, stage in STAGES.items() if name in stages}
    ends = itertools.accumulate(shares.values())
    found = {s: limit * end / sum(shares.values()) for s, end in zip(shares, ends, strict=True)}
    return {s: limit if s == "install" else end for s, end in found.items()}  # all the rest need it


def main(arguments: list[str] | None = None) -> int:
    start = time.monotonic()
    options = parse(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU here; --device cpu rehearses without one")
    options.out.mkdir(parents=True, exist_ok=True)
    if "training" in options.stages:  # or an arm that fails would show an earlier call's figure
        (options.out / "training.json").unlink(missing_ok=True)
    run = Run(options)
    with tempfile.TemporaryDirectory() as folder:
        options.rows = Path(folder, "rows.jsonl")
        try:
            run.stages(start)
        finally:
            if "benchmarks" in options.stages:
                print(f"\n{saved.summary(run.results)}")
            print(f"\n{run.report()}\n\nresults and log in {options.out}")
    return int(bool({*run.results["jobs"].values()} - {"ok"} or run.results["warnings"]))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no job outlives the command
    sys.exit(main())
