"""Times the agents beside skrl's, in turns. Adds to OUT/training.json, and prints its tables.

An arm that raises is listed under "failures", the others go on, and the exit status is 1. A crash
or a hang takes the whole process, so on a GPU give each arm its own, one after another:

    python -m benchmarks.training --workloads sac --arms fastrnn --out OUT           # graphed
    python -m benchmarks.training --workloads sac --arms "fastrnn, eager" --out OUT
    python -m benchmarks.training --workloads sac --arms stock --out OUT

Each leaves a row with "workload", "arm" and "iterations_a_second" in the list "training". On the
CPU, where speed drifts, name the arms in one command: only then do they take turns.
"""

import argparse
import contextlib
import gc
import json
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import machine, routes, saved
from benchmarks.training import counting, stand_in
from benchmarks.training.sessions import ARMS, EAGER, WORKLOADS, WRITE_INTERVAL, Session, Workload

_PARTS = ("timings", "counts", "python")
_PYTHON_ROWS = 128
_SOAKED = {  # small, so that a leak of a few bytes a step stands out
    "sac": WORKLOADS["sac"]._replace(rows=8, cfg={"gradient_steps": 1, "batch_size": 2}),
    "ppo": WORKLOADS["ppo"]._replace(rows=8, cfg=WORKLOADS["ppo"].cfg | {"learning_epochs": 2}),
}


class Record:
    """training.json, rewritten after each result. A row replaces an earlier one of its name."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self.failed = folder / "training.json", False
        self.results = json.loads(self._path.read_text()) if self._path.exists() else {}
        self.results["machine"] = machine.describe(device.type, sys.path)
        self.results.setdefault("training", [])

    def keep(self, kind: str, row: dict[str, Any]) -> None:
        names = "workload", "arm", "threads"
        rows = self.results.get(kind, [])
        others = [old for old in rows if any(old.get(name) != row.get(name) for name in names)]
        self.results[kind] = [*others, row]
        draft = self._path.with_suffix(".draft")
        draft.write_text(saved.dumps(self.results))
        draft.replace(self._path)

    @contextlib.contextmanager
    def attempt(self, workload: str, arm: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failed, cause = True, f"{type(error).__name__}: {error}".splitlines()[0]
            self.keep("failures", {"workload": workload, "arm": arm, "error": cause})


def race(name: str, options: argparse.Namespace, folder: str, record: Record) -> None:
    workload = WORKLOADS[name]
    arms = options.arms if workload.memory <= 1_000 else options.arms[:2]  # each takes gigabytes
    running: dict[str, tuple[Session, int, list[float]]] = {}  # iterations a round, and the rates
    served: dict[str, str] = {}
    for arm in arms:
        with record.attempt(name, arm):
            routes.forget()
            session = Session(workload, arm, options.device, folder)
            session.warm_up()
            served[arm] = routes.taken()
            updates = options.seconds / session.seconds(workload.period)
            running[arm] = session, workload.period * max(round(updates), 1), []
    for _ in range(options.rounds):
        for arm in list(running):
            with record.attempt(name, arm):
                session, count, rates = running.pop(arm)  # for good, if it fails
                running[arm] = session, count, [*rates, count / session.seconds(count)]
    for arm, (session, count, rates) in running.items():
        with record.attempt(name, arm):
            phases = session.seconds_by_phase(count)
            row = {
                "workload": name,
                "arm": arm,
                "route": served[arm],
                "threads": torch.get_num_threads(),
                "iterations_a_second": round(statistics.median(rates), 3),
                "rounds": [round(rate, 3) for rate in rates],
                "ms": {phase: round(1e3 * s / count, 3) for phase, s in phases.items()},
            }
            record.keep("training", row)


def count(workload: Workload, arm: str, folder: str) -> dict[str, float]:
    """Counts ops, reads and layer calls for each gradient step, on the CPU.

    A step's share of acting and recording is included.
    """
    session, calls = Session(workload, arm, torch.device("cpu"), folder), []
    session.iterate(workload.period)
    for model in set(session.agent.models.values()):
        if isinstance(model.layer, nn.RNNBase):
            model.layer.register_forward_hook(lambda layer, *_: calls.append(layer.training))
    with counting.counted() as counts:
        session.iterate(workload.period)
    totals = {"ops": counts.ops.total(), "reads": counts.reads.total(), "layer_calls": sum(calls)}
    return {key: round(total / workload.gradient_steps, 1) for key, total in totals.items()}


def python_time(name: str, options: argparse.Namespace, folder: str) -> dict[str, Any]:
    """Measures the Python of a graphed iteration, on the CPU with replays that do nothing.

    Ops outside the graphs do run, so it uses few rows. Python's time does not depend on them.
    """
    torch.set_num_threads(1)
    workload, times = WORKLOADS[name], []
    workload = workload._replace(rows=min(workload.rows, _PYTHON_ROWS))
    count = WRITE_INTERVAL + -WRITE_INTERVAL % workload.period  # each round writes statistics
    with stand_in.installed(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the policy acts otherwise")  # as no replay does anything
        session = Session(workload, "fastrnn", torch.device("cpu"), folder)
        session.warm_up()
        for _ in range(options.rounds):
            began = time.thread_time()
            session.iterate(count)
            times.append(round(1e3 * (time.thread_time() - began) / count, 3))
    return {"workload": name, "arm": "fastrnn", "ms": statistics.median(times), "rounds": times}


def soak(name: str, options: argparse.Namespace, folder: str) -> dict[str, Any]:
    """Measures the memory in use after each tenth of a long run: the GPU's, or the resident set."""
    session, used = Session(_SOAKED[name], "fastrnn", options.device, folder), []
    for _ in range(10):
        session.iterate(options.soak // 10)
        if options.device.type == "cuda":
            used.append(torch.cuda.memory_reserved(options.device))
        else:
            status = Path("/proc/self/status").read_text()
            used.append(1024 * int(status.partition("VmRSS:")[2].split()[0]))
    return {
        "workload": name,
        "iterations": options.soak,
        "mib": [round(b / 2**20, 2) for b in used],
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--arms", nargs="+", choices=ARMS, help="default: all, but the CPU has only one of ours")
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="a GPU has only the first")
    add("--threads", nargs="+", type=int, help="default: 1 and 2 on the CPU")
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=1.0, help="for an arm in a round, at one update or more")
    add("--soak", type=int, default=0, help="iterations over which to follow the memory in use")
    add("--out", type=Path, default=Path("runs", time.strftime("training-%Y%m%d-%H%M%S")))
    options = parser.parse_args(arguments)
    warnings.filterwarnings("ignore", "skrl's own")
    on_cpu, record = options.device.type == "cpu", Record(options.out, options.device)
    options.arms = options.arms or [arm for arm in ARMS if not (on_cpu and arm == EAGER)]
    options.threads = options.threads or ([1, 2] if on_cpu else [torch.get_num_threads()])

    with tempfile.TemporaryDirectory() as folder:
        small = [name for name in options.workloads if name in _SOAKED]
        for name in small if options.soak else ():
            gc.collect()
            with record.attempt(name, "fastrnn"):
                record.keep("soaks", soak(name, options, folder))
        for threads in options.threads if "timings" in options.parts else ():
            torch.set_num_threads(threads)
            for name in options.workloads:
                gc.collect()  # the last agents, and their memories
                race(name, options, folder, record)
        for name in small if on_cpu and "counts" in options.parts else ():
            for arm in options.arms:
                with record.attempt(name, arm):
                    found = count(WORKLOADS[name], arm, folder)
                    record.keep("counts", {"workload": name, "arm": arm, **found})
        for name in small if on_cpu and "python" in options.parts else ():
            if "fastrnn" in options.arms:
                with record.attempt(name, "fastrnn"):
                    record.keep("python", python_time(name, options, folder))
    print(saved.summary(record.results), f"\n\nresults in {options.out}")
    if record.failed:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
