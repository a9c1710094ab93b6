"""Times an adapter beside its framework, in turns: `python -m benchmarks.frameworks sb3`."""

import argparse
import contextlib
import importlib
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks import routes
from benchmarks.frameworks.setups import difference
from benchmarks.frameworks.workloads import EAGER, WORKLOADS, Workload, table
from benchmarks.tables import Row
from benchmarks.training import stand_in
from fastrnn._bench import meters

_ARMS = ("fastrnn", "stock")  # ours first, so that it pays for what a process allocates once
_FEW = {"environments": 8, "steps": 8, "hidden": 8, "epochs": 16, "minibatches": 4}


def measure(workload: Workload, device: str, rounds: int, folder: str) -> Row:
    """Runs each arm. The first iteration gives memory and weights, and later ones the times."""
    setup = importlib.import_module(f"benchmarks.frameworks.with_{workload.framework}")
    sizes = workload.sizes._replace(**workload.on_gpu if device == "cuda" else {})
    sessions, learnt, row = {}, {}, {}
    arms: dict[str, dict[str, bool]] = {arm: {} for arm in _ARMS}
    if device == "cuda" and workload.has_graphs:
        arms[EAGER] = {"cuda_graph": False}
    routes.forget()
    for arm, own in arms.items():
        _seed(0)
        session = setup.session(sizes, arm != "stock", device, folder, **workload.keywords, **own)
        sessions[arm], start = session, session.weights()
        with meters.peak_memory(device) as peak:
            session.collect()
            session.update()
        learnt[arm] = session.weights()
        row[arm] = {"peak_mib": round(peak[0] / 2**20, 1) if peak else None}
    times: dict[tuple[str, str], list[float]] = {}
    for turn in range(1, rounds + 1):
        for arm, session in sessions.items():
            _seed(turn)  # so that both meet the same episodes
            for key, phase in {"rollout_ms": session.collect, "update_ms": session.update}.items():
                times.setdefault((arm, key), []).append(_seconds(phase, device))
    for (arm, key), seconds in times.items():
        row[arm][key] = round(1e3 * statistics.median(seconds), 2)
        row[arm].setdefault("rounds", {})[key] = [round(1e3 * each, 2) for each in seconds]
    found = difference(learnt["fastrnn"], learnt["stock"], start)
    return row | {"difference": found, "route": routes.taken()}


def python_ms(workload: Workload, rounds: int, folder: str) -> float:
    """Measures the Python around a graphed minibatch, on the CPU with replays that do nothing.

    Ops outside the graphs do run, so it uses small sizes. Python's time does not depend on them.
    """
    setup = importlib.import_module(f"benchmarks.frameworks.with_{workload.framework}")
    sizes, times = workload.sizes._replace(**_FEW), []
    with stand_in.installed():
        session = setup.session(sizes, True, "cpu", folder, cuda_graph=True)
        for _ in range(1 + rounds):
            session.collect()
            times.append(_seconds(session.update, "cpu") / (sizes.epochs * sizes.minibatches))
    return round(1e3 * statistics.median(times[1:]), 3)


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)


def _seconds(function: Callable[[], object], device: str) -> float:
    """Times a function. On the CPU it counts this thread's time, so other processes add none."""
    if device == "cuda":
        return meters.wall_seconds(function, device)
    start = time.thread_time()
    function()
    return time.thread_time() - start


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workload", choices=WORKLOADS)
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--rounds", type=int, default=3)
    add("--out", type=Path, help="a file of JSON lines, to add the result to")
    options = parser.parse_args(arguments)
    workload = WORKLOADS[options.workload]
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.allow_tf32 = True  # as in Isaac Lab's scripts
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        row = measure(workload, options.device, options.rounds, folder)
        if workload.has_graphs:
            row["python_ms"] = python_ms(workload, options.rounds, folder)
    row = {"workload": options.workload, **row}
    print(table({"frameworks": [row]}))
    if options.out:
        with options.out.open("a") as file:
            file.write(json.dumps({"part": "frameworks", **row}) + "\n")


if __name__ == "__main__":
    main()
