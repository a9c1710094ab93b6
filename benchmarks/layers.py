"""One job of `benchmarks.run`: measures a part of the suite, and appends a JSON line a result."""

import argparse
import collections
import json
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import routes
from benchmarks.arms import arms
from benchmarks.workloads import SWEEPS, named, variants
from fastrnn._bench import meters, timing
from fastrnn._bench.calls import ArmCall, Case
from fastrnn._bench.timing import Row

Rows = Iterator[Row]
_KERNELS_NAMED, _NAME_LENGTH = 3, 120


class Suite:
    """Each public method is a part: it yields the results of one workload."""

    def __init__(self, options: argparse.Namespace, precision: str) -> None:
        self.device, self.precision = options.device, precision
        self.seconds, self.cache = options.seconds, options.cache
        self.arms = {arm: arms(options.device)[arm] for arm in options.arms}

    def parity(self, name: str) -> Rows:
        """Yields the worst error against float64, over the output and every gradient."""
        case = self._case(name)
        for arm in self.arms:
            call = ArmCall(case, self.arms[arm])
            error = call.error(call())
            yield {"arm": arm, "error": float(f"{error:.2g}")}
            call.check(error)

    def timings(self, name: str) -> Rows:
        graphs = self.device == "cuda"
        return timing.compare(self._case(name), self.arms, self.seconds, graphs=graphs)

    def kernels(self, name: str) -> Rows:
        """Yields the longest kernels. Run it in its own process: profiling slows later calls."""
        case = self._case(name)
        for arm in self.arms:
            call = ArmCall(case, self.arms[arm])
            meters.wall_seconds(call, self.device)
            with torch.profiler.profile() as profile:
                meters.wall_seconds(call, self.device)
            kind = getattr(torch.autograd.DeviceType, self.device.upper())
            events = [event for event in profile.events() if event.device_type == kind]
            spent = collections.Counter[str]()
            for event in events:
                spent[event.name[:_NAME_LENGTH]] += round(event.time_range.elapsed_us())
            longest = dict(spent.most_common(_KERNELS_NAMED))
            yield {"arm": arm, "launches": len(events), "us": longest}

    def sweeps(self, name: str) -> Rows:
        swept = {key: arm for key, arm in self.arms.items() if key != "step_loop"}
        budget = self.seconds / 4, timing.ROUND_LIMIT / 4
        for axis, values in SWEEPS.items():
            for value in values:
                point = f"{name},{axis}={value}"
                for row in timing.compare(self._case(point), swept, *budget):
                    yield {"workload": point, **row, "of": name, "axis": axis, "value": value}

    def scaling(self, name: str) -> Rows:
        """Times larger variants of ours, unchecked: their float64 would take tens of gigabytes."""
        base, done, *large = variants(name).items()
        # A large call runs back to back, as in training. A virtual machine's host takes back what
        # lies free for seconds, and the call would pay to get it again.
        for group in ([base, done], *([variant] for variant in large)):
            timers = [self._warm_timer(variant) for _, variant in group]
            timing.take_turns(timers, self.seconds)
            for (axis, variant), timer in zip(group, timers, strict=True):
                row = {"workload": variant, "arm": "fastrnn", **timer.summary()}
                yield row | {"of": name, "axis": axis}

    def first_calls(self, name: str) -> Rows:
        """Yields how much longer the first call takes than the second, in a new process."""
        # What torch sets up for any model: a context, cuBLAS, threads, and autograd's imports.
        square = torch.ones(256, 256, device=self.device, requires_grad=True)
        torch.autograd.grad(square @ square, square, torch.ones_like(square))
        for arm in self.arms:
            call = ArmCall(self._case(name), self.arms[arm])
            first, second = (meters.wall_seconds(call, self.device) for _ in range(2))
            yield {"arm": arm, "cache": self.cache, "seconds": round(max(first - second, 0), 3)}

    def _case(self, name: str) -> Case:
        routes.forget()
        return Case(named(name), self.device, self.precision)

    def _warm_timer(self, name: str) -> timing.Timer:
        timer = timing.Timer(ArmCall(self._case(name), self.arms["fastrnn"]), self.device)
        timer.warm_up()
        return timer


def _measure(options: argparse.Namespace, precision: str) -> Rows:
    """Yields each workload's results, or a failure if it raises."""
    suite = Suite(options, precision)
    for name in options.workloads:
        try:
            for row in getattr(suite, options.part)(name):
                if backend := suite.arms[row["arm"]].backend:
                    row["route"] = routes.taken(backend)
                yield {"workload": name} | row
        except Exception as failure:
            traceback.print_exc()
            arm = ", ".join(options.arms)
            yield {"workload": name, "arm": arm, "failure": timing.cause(failure)}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("part", choices=[name for name in vars(Suite) if not name.startswith("_")])
    add("--workloads", nargs="+", required=True)
    add("--arms", nargs="+", required=True)
    add("--device", required=True)
    add("--precision", nargs="+", required=True)
    add("--threads", type=int, required=True)
    add("--seconds", type=float, required=True)
    add("--out", type=Path, required=True)
    add("--cache", choices=["empty", "filled"], help="compiled kernels go beside --out instead")
    options = parser.parse_args(arguments)
    if options.cache:
        for variable in ("FASTRNN_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = str(options.out.with_name(variable.lower()))
    torch.set_num_threads(options.threads)
    failed = False
    for precision in options.precision:
        common = {"part": options.part, "threads": options.threads, "precision": precision}
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=precision == "tf32"):
            for row in _measure(options, precision):
                if "failure" in row:
                    failed, row["part"] = True, "failures"
                    print("{arm} failed on {workload}: {failure}".format_map(row))
                with options.out.open("a") as file:  # in one write, as other jobs may share it
                    file.write(json.dumps(common | row) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
