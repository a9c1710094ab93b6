"""One job of `benchmarks.run`: measures a part of the suite, and appends a JSON line a result."""

import argparse
import contextlib
import json
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import ceilings, meters
from benchmarks.calls import Call
from benchmarks.race import PATIENCE, Runner, entered, race
from benchmarks.workloads import SWEEPS, named, variants

Rows = Iterator[dict[str, Any]]


class Suite:
    """Each public method is a part: it yields the results of one workload."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.device, self.precision = options.device, options.precision
        self.seconds, self.cache = options.seconds, options.cache
        self.arms, self.failed = options.arms, False

    def timings(self, name: str) -> Rows:
        runners = self._race([(name, arm) for arm in self.arms], self.seconds)
        if self.device != "cuda":
            yield from _rows(runners)
            return
        for row, runner in zip(_rows(runners), runners.values(), strict=True):
            seconds = None
            with self._alone(name, row["arm"]):  # the wall time stands without the profiler
                seconds = meters.kernel_seconds(runner.function)
            yield row | {"device_ms": seconds and round(seconds * 1e3, 4)}
        # Last, since a capture that fails may leave the process unusable.
        for entry, runner in runners.items():
            if entry[1] == "segment_loop":  # it reads the mask on the host
                continue
            with self._alone(*entry):
                replay = Runner(meters.graphed(runner.function), self.device)
                race([replay], self.seconds / 2)
                yield next(_rows({entry: replay})) | {"graphed": True}

    def sweeps(self, name: str) -> Rows:
        arms = [arm for arm in self.arms if arm != "step_loop"]
        for axis, values in SWEEPS.items():
            for value in values:
                entries = [(f"{name},{axis}={value}", arm) for arm in arms]
                for row in _rows(self._race(entries, self.seconds / 4, PATIENCE / 4)):
                    yield row | {"of": name, "axis": axis, "value": value}

    def scaling(self, name: str) -> Rows:
        axes = {variant: axis for axis, variant in variants(name).items()}
        base, done, *large = [(variant, "fastrnn") for variant in axes]
        # A large call runs back to back, as in training. A virtual machine's host takes back what
        # lies free for seconds, and the call would pay to get it again.
        for entries in ([base, done], *([entry] for entry in large)):
            for row in _rows(self._race(entries, self.seconds)):
                yield row | {"of": name, "axis": axes[row["workload"]]}

    def first_calls(self, name: str) -> Rows:
        """How much longer the first call takes than the second. It needs a process of its own."""
        # What torch sets up for any model: a context, cuBLAS, threads, and autograd's imports.
        square = torch.ones(256, 256, device=self.device, requires_grad=True)
        torch.autograd.grad(square @ square, square, torch.ones_like(square))
        for arm in self.arms:
            call = Call(named(name), arm, self.device, self.precision)
            first, second = (meters.wall_seconds(call, self.device) for _ in range(2))
            extra = round(max(first - second, 0), 3)
            yield {"workload": name, "arm": arm, "cache": self.cache, "seconds": extra}

    def _race(
        self, entries: list[tuple[str, str]], seconds: float, patience: float = PATIENCE
    ) -> dict[tuple[str, str], Runner]:
        runners = {}
        for name, arm in entries:
            with self._alone(name, arm):
                runners[name, arm] = entered(Call(named(name), arm, self.device, self.precision))
        race(list(runners.values()), seconds, patience)
        return runners

    @contextlib.contextmanager
    def _alone(self, name: str, arm: str) -> Iterator[None]:
        """If an arm is wrong, missing or out of memory, the others go on."""
        try:
            yield
        except Exception:
            print(f"{arm} failed on {name}:\n{traceback.format_exc()}")
            self.failed = True


def _rows(runners: dict[tuple[str, str], Runner]) -> Rows:
    for (name, arm), runner in runners.items():
        yield {"workload": name, "arm": arm, **runner.summary()}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("part", choices=[name for name in vars(Suite) if not name.startswith("_")])
    add("--workloads", nargs="+", required=True)
    add("--arms", nargs="+", required=True)
    add("--device", required=True)
    add("--precision", required=True)
    add("--threads", type=int, required=True)
    add("--seconds", type=float, required=True)
    add("--out", type=Path, required=True)
    add("--cache", choices=["empty", "filled"], help="compiled kernels go beside --out instead")
    options = parser.parse_args(arguments)
    if options.cache:
        for variable in ("FASTRNN_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = str(options.out.with_name(variable.lower()))
    torch.set_num_threads(options.threads)
    suite = Suite(options)
    common = {"part": options.part, "threads": options.threads, "precision": options.precision}
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=options.precision == "tf32"),
        options.out.open("a") as file,
    ):
        if options.part == "timings":
            row = ceilings.measure(options.device, options.precision) | {"part": "ceilings"}
            print(json.dumps(common | row), file=file, flush=True)
        for name in options.workloads:
            for row in getattr(suite, options.part)(name):
                print(json.dumps(common | row), file=file, flush=True)
    return int(suite.failed)


if __name__ == "__main__":
    sys.exit(main())
