"""Times calls in turns, so that a machine whose speed drifts treats them alike."""

import statistics
from collections.abc import Callable
from typing import Any

from benchmarks import meters
from benchmarks.calls import Call

ROUNDS = 5
# A call is repeated only as often as fits into this many seconds, and a slower one not at all.
PATIENCE = 6.0


class Runner:
    """A function that is being timed."""

    def __init__(self, function: Callable[[], object], device: str) -> None:
        self.function, self.device = function, device
        self.times: list[float] = []
        self.peak: list[int] = []
        self.warm_up_seconds = 0.0

    def warm_up(self, check: Callable[[Any], None] | None = None) -> None:
        """Also measures the memory: in a second call, when caches are filled, if that is quick."""
        results: list[object] = []
        self._probe(lambda: results.append(self.function()))
        if check:
            check(results[0])
        results.clear()
        if self.device == "cuda" or self.warm_up_seconds < PATIENCE:  # a GPU's first call compiles
            self._probe(self.function)

    def run(self, turn: int, seconds: float) -> None:
        """One of the rounds that together take `seconds`."""
        if (turn + 1) * min(self.times, default=self.warm_up_seconds) > PATIENCE:
            return
        spent = 0.0
        while not spent or spent < seconds / ROUNDS:
            self.times.append(meters.wall_seconds(self.function, self.device))
            spent += self.times[-1]

    def summary(self) -> dict[str, Any]:
        times = self.times or [self.warm_up_seconds]
        low, median, high = statistics.quantiles(times * 2, n=4)  # twice, as it needs two
        seconds = {"median": median, "min": min(times), "iqr": high - low}
        return {
            "calls": len(times),
            **{f"{key}_ms": round(value * 1e3, 4) for key, value in seconds.items()},
            "peak_mib": round(self.peak[0] / 2**20, 2) if self.peak else None,
        }

    def _probe(self, function: Callable[[], object]) -> None:
        with meters.peak_memory(self.device) as self.peak:
            self.warm_up_seconds = meters.wall_seconds(function, self.device)


def entered(call: Call) -> Runner:
    """Warmed up, and checked unless it is the standard itself."""
    runner = Runner(call, call.device)
    runner.warm_up(None if call.arm == "fastrnn" else call.check)
    return runner


def race(runners: list[Runner], seconds: float) -> None:
    for turn in range(ROUNDS):
        for runner in runners:
            runner.run(turn, seconds)
