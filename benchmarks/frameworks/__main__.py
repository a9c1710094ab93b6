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

from benchmarks.frameworks.setups import difference
from benchmarks.frameworks.workloads import WORKLOADS, Workload, table
from benchmarks.tables import Row
from fastrnn._bench import meters

_ARMS = ("fastrnn", "stock")  # ours first, so that it pays for what a process allocates once


def measure(workload: Workload, device: str, rounds: int, folder: str) -> Row:
    """The first iteration gives the memory and the weights, and the later ones the times."""
    setup = importlib.import_module(f"benchmarks.frameworks.with_{workload.framework}")
    sizes = workload.sizes._replace(**workload.on_gpu if device == "cuda" else {})
    sessions, learnt, row = {}, {}, {}
    for arm in _ARMS:
        _seed(0)
        session = setup.session(sizes, arm == "fastrnn", device, folder, **workload.keywords)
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
    return row | {"difference": difference(learnt["fastrnn"], learnt["stock"], start)}


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)


def _seconds(function: Callable[[], object], device: str) -> float:
    """On the CPU, the one thread's own time, which other processes do not add to."""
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
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.allow_tf32 = True  # as in Isaac Lab's scripts
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        row = measure(WORKLOADS[options.workload], options.device, options.rounds, folder)
    row = {"workload": options.workload, **row}
    print(table({"frameworks": [row]}))
    if options.out:
        with options.out.open("a") as file:
            file.write(json.dumps({"part": "frameworks", **row}) + "\n")


if __name__ == "__main__":
    main()
