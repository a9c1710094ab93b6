"""Times the agents beside skrl's, in turns. Writes training.json, and prints its tables."""

import argparse
import gc
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import machine, saved
from benchmarks.training import counting
from benchmarks.training.sessions import ARMS, WORKLOADS, Session, Workload

_WARM_UP_ITERATIONS = 5  # so that acting, and a SAC step, are captured before they are timed
_SOAKED = {  # small, so that a leak of a few bytes a step stands out
    "sac": WORKLOADS["sac"]._replace(rows=8, cfg={"gradient_steps": 1, "batch_size": 2}),
    "ppo": WORKLOADS["ppo"]._replace(rows=8, cfg=WORKLOADS["ppo"].cfg | {"learning_epochs": 2}),
}


def race(name: str, options: argparse.Namespace, folder: str) -> list[dict[str, Any]]:
    workload = WORKLOADS[name]
    arms = options.arms if workload.memory <= 1_000 else options.arms[:2]  # each takes gigabytes
    sessions = {arm: Session(workload, arm, options.device, folder) for arm in arms}
    counts, rates = {}, {arm: list[float]() for arm in arms}
    for arm, session in sessions.items():
        session.iterate(max(workload.period, _WARM_UP_ITERATIONS * (arm == "fastrnn")))
        session.iterate(-session.timestep % workload.period)
        updates = options.seconds / session.seconds(workload.period)
        counts[arm] = workload.period * max(round(updates), 1)
    for _ in range(options.rounds):
        for arm, session in sessions.items():
            rates[arm].append(counts[arm] / session.seconds(counts[arm]))
    rows = []
    for arm, session in sessions.items():
        phases = session.seconds_by_phase(counts[arm])
        rows.append(
            {
                "workload": name,
                "arm": arm,
                "threads": torch.get_num_threads(),
                "iterations_a_second": round(statistics.median(rates[arm]), 3),
                "rounds": [round(rate, 3) for rate in rates[arm]],
                "ms": {phase: round(1e3 * s / counts[arm], 3) for phase, s in phases.items()},
            }
        )
    return rows


def count(workload: Workload, arm: str, folder: str) -> dict[str, float]:
    """For each gradient step, with its share of acting and recording. Always on the CPU."""
    session, calls = Session(workload, arm, torch.device("cpu"), folder), []
    session.iterate(workload.period)
    for model in set(session.agent.models.values()):
        if isinstance(model.layer, nn.RNNBase):
            model.layer.register_forward_hook(lambda layer, *_: calls.append(layer.training))
    with counting.counted() as counts:
        session.iterate(workload.period)
    totals = {"ops": counts.ops.total(), "reads": counts.reads.total(), "layer_calls": sum(calls)}
    return {key: round(total / workload.gradient_steps, 1) for key, total in totals.items()}


def soak(name: str, options: argparse.Namespace, folder: str) -> dict[str, Any]:
    """The memory in use after each tenth of a long run: the GPU's, or all that is resident."""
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
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    add("--threads", nargs="+", type=int, help="default: 1 and 2 on the CPU")
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=1.0, help="for an arm in a round, at one update or more")
    add("--soak", type=int, default=0, help="iterations over which to follow the memory in use")
    add("--out", type=Path, default=Path("runs", time.strftime("training-%Y%m%d-%H%M%S")))
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "skrl's own")

    on_cpu = options.device.type == "cpu"
    results: dict[str, Any] = {"machine": machine.describe(options.device.type, sys.path)}

    def keep(kind: str, rows: list[dict[str, Any]]) -> None:
        results.setdefault(kind, []).extend(rows)
        (options.out / "training.json").write_text(saved.dumps(results))
        gc.collect()

    with tempfile.TemporaryDirectory() as folder:
        small = [name for name in options.workloads if name in _SOAKED]
        for name in small if options.soak else ():
            keep("soaks", [soak(name, options, folder)])
        for threads in options.threads or ([1, 2] if on_cpu else [torch.get_num_threads()]):
            torch.set_num_threads(threads)
            for name in options.workloads:
                keep("training", race(name, options, folder))
        for name in small if on_cpu else ():
            for arm in options.arms:
                found = count(WORKLOADS[name], arm, folder)
                keep("counts", [{"workload": name, "arm": arm, **found}])
    print(saved.summary(results), f"\n\nresults in {options.out}")


if __name__ == "__main__":
    main()
