"""Times calls in turns, so that a machine whose speed drifts treats them alike."""

import statistics
from collections.abc import Callable
from typing import Any

from benchmarks import meters
from benchmarks.calls import Call

PATIENCE = 1.0  # seconds for each round: a slower call is left out of the last ones
_FEWEST_ROUNDS = 5
_LONGEST_TURN = 0.1  # seconds: a shared host's speed changes by the second
_ONCE_ABOVE = 10.0  # seconds: so long a call gains nothing from a warm-up, and is not repeated
_REMEASURED_BELOW = 0.5  # seconds: so small a call's memory is blurred by its first use


class Runner:
    """A function that is being timed."""

    def __init__(self, function: Callable[[], object], device: str) -> None:
        self.function, self.device = function, device
        self.times: list[float] = []
        self.peak: list[int] = []
        self.first_seconds = 0.0

    def warm_up(self) -> Any:
        """Returns what the function does."""
        results: list[object] = []
        with meters.peak_memory(self.device) as self.peak:
            seconds = meters.wall_seconds(lambda: results.append(self.function()), self.device)
        self.first_seconds = 0.0 if self.device == "cuda" else seconds  # a GPU's includes compiling
        return results[0]

    def run(self, turn: int, seconds: float, patience: float) -> None:
        """One turn of `seconds`, unless it would take all the turns beyond `patience`."""
        if self.first_seconds > _ONCE_ABOVE or (turn and (turn + 1) * min(self.times) > patience):
            return
        spent = 0.0
        while not spent or spent < seconds:
            self.times.append(meters.wall_seconds(self.function, self.device))
            spent += self.times[-1]

    def remeasure_memory(self) -> None:
        if self.peak and self.times and min(self.times) < _REMEASURED_BELOW:
            with meters.small_pages(), meters.peak_memory(self.device) as self.peak:
                self.function()

    def summary(self) -> dict[str, Any]:
        times = self.times or [self.first_seconds]
        low, median, high = statistics.quantiles(times * 2, n=4)  # twice, as it needs two
        seconds = {"median": median, "min": min(times), "iqr": high - low}
        return {
            "calls": len(times),
            **{f"{key}_ms": round(value * 1e3, 4) for key, value in seconds.items()},
            "peak_mib": round(self.peak[0] / 2**20, 2) if self.peak else None,
        }


def entered(call: Call) -> Runner:
    """Warmed up, and checked unless it is the standard itself."""
    runner = Runner(call, call.device)
    results = runner.warm_up()
    if call.arm != "fastrnn":
        call.check(results)
    return runner


def race(runners: list[Runner], seconds: float, patience: float = PATIENCE) -> None:
    """Gives each runner `seconds` in all, or a call in each round if that is more."""
    rounds = max(_FEWEST_ROUNDS, round(seconds / _LONGEST_TURN))
    for turn in range(rounds):
        for runner in runners:
            runner.run(turn, seconds / rounds, patience * rounds)
    for runner in runners:
        runner.remeasure_memory()
