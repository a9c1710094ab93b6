"""Times arms in turns, so that a machine whose speed drifts treats them alike."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastrnn._bench import meters
from fastrnn._bench.arms import Arm
from fastrnn._bench.calls import ArmCall, Case

Row = dict[str, Any]

ROUND_LIMIT = 1.0  # seconds for each round: a slower call is left out of the last ones
_FEWEST_ROUNDS = 5
_LONGEST_TURN = 0.1  # seconds: a shared host's speed changes by the second
_ONCE_ABOVE = 10.0  # seconds: so long a call gains nothing from a warm-up, and is not repeated
_REMEASURED_BELOW = 0.5  # seconds: so small a call's memory is blurred by its first use


class Timer:
    """A function that is being timed."""

    def __init__(self, function: Callable[[], object], device: str) -> None:
        self.function, self.device = function, device
        self.times: list[float] = []
        self.peak: list[int] = []
        self.first_seconds = 0.0

    def warm_up(self) -> Any:
        """Calls the function once, measures its peak memory, and returns its result."""
        results: list[object] = []
        with meters.peak_memory(self.device) as self.peak:
            seconds = meters.wall_seconds(lambda: results.append(self.function()), self.device)
        self.first_seconds = 0.0 if self.device == "cuda" else seconds  # a GPU's includes compiling
        return results[0]

    def take_turn(self, turn: int, seconds: float, limit: float) -> None:
        """Times calls for `seconds`, unless this turn would take the total past `limit`."""
        if self.first_seconds > _ONCE_ABOVE or (turn and (turn + 1) * min(self.times) > limit):
            return
        spent = 0.0
        while not spent or spent < seconds:
            self.times.append(meters.wall_seconds(self.function, self.device))
            spent += self.times[-1]

    def remeasure_memory(self) -> None:
        if self.peak and self.times and min(self.times) < _REMEASURED_BELOW:
            with meters.small_pages(), meters.peak_memory(self.device) as self.peak:
                self.function()

    def summary(self) -> Row:
        times = self.times or [self.first_seconds]
        low, median, high = statistics.quantiles(times * 2, n=4)  # twice, as it needs two
        seconds = {"median": median, "min": min(times), "iqr": high - low}
        return {
            "calls": len(times),
            **{f"{key}_ms": round(value * 1e3, 4) for key, value in seconds.items()},
            "peak_mib": round(self.peak[0] / 2**20, 2) if self.peak else None,
        }


def take_turns(timers: list[Timer], seconds: float, round_limit: float = ROUND_LIMIT) -> None:
    """Times each function for `seconds` in all, and at least once in each round."""
    rounds = max(_FEWEST_ROUNDS, round(seconds / _LONGEST_TURN))
    for turn in range(rounds):
        for timer in timers:
            timer.take_turn(turn, seconds / rounds, round_limit * rounds)
    for timer in timers:
        timer.remeasure_memory()


def compare(
    case: Case,
    arms: dict[str, Arm],
    seconds: float,
    round_limit: float = ROUND_LIMIT,
    graphs: bool = False,
) -> Iterator[Row]:
    """Checks each arm against the reference, and times those that pass.

    Yields each arm's "failure", or its wall time. With `graphs` each gets a second row, with its
    "device_ms" or why it has "no_graph", which in ours is a "failure". Those come last, since a
    capture that fails may spoil the process.
    """
    passed: dict[str, tuple[ArmCall, Timer, float]] = {}
    for name, arm in arms.items():
        try:
            call = ArmCall(case, arm)
            timer = Timer(call, case.device)
            error = call.error(timer.warm_up())
            call.check(error)
            passed[name] = call, timer, error
        except Exception as failure:  # wrong, missing or out of memory: the others go on
            yield {"arm": name, "failure": cause(failure)}
    take_turns([timer for _, timer, _ in passed.values()], seconds, round_limit)
    for name, (_, timer, error) in passed.items():
        yield {"arm": name, **timer.summary(), "error": float(f"{error:.2g}")}
    if graphs:
        for name in sorted(passed, key=lambda name: not arms[name].backend):
            yield {"arm": name, **_as_graph(passed[name][0], seconds)}


def cause(failure: BaseException) -> str:
    """Describes an exception in one line."""
    return f"{type(failure).__name__}: {failure}".splitlines()[0]


def _as_graph(call: ArmCall, seconds: float) -> Row:
    if call.arm.reads_on_host:
        return {"no_graph": "it reads the mask on the host"}
    try:
        replay, results = meters.capture(call)
        for result in results:
            result.fill_(torch.nan)
        replay()
        call.check(call.error(results))  # a graph that missed a kernel would look fast
        return {"device_ms": round(1e3 * meters.device_seconds(replay, seconds / 2), 4)}
    except Exception as failure:
        return {"failure" if call.arm.backend else "no_graph": f"as a graph, {cause(failure)}"}
