"""What the project aims for, judged by saved results. A target with no results is left out."""

import statistics
from collections.abc import Iterable, Iterator

from benchmarks.tables import Results, Row, eager, grouped, growth, markdown, on
from benchmarks.workloads import ODD, TINY, WORKLOADS
from fastrnn._bench.arms import RESETTING

_AVERAGED = ("sac", "ant", "legged", "long_gru", "long_lstm")
# Estimates for an H100 in tf32: over plain cuDNN's device time, and the segment loop's wall time.
_ON_A_GPU = {
    "sac": (1.8, 10),
    "ant": (3, 30),
    "legged": (2.4, 25),
    "hand": (1.25, 1.5),
    "factory": (2, 3),
    "long_gru": (1.5, 50),
    "long_lstm": (1.5, 50),
    "step": (2.5, 3),
}

Lines = Iterator[list[str]]


def table(results: Results) -> str:
    own = _gpu(results) if "gpu" in results["machine"] else _cpu(results)
    return markdown(["measure", "target", "found", "holds"], [*own, *_everywhere(results)])


def ratios(rows: list[Row], arms: Iterable[str], key: str = "median_ms") -> dict[str, float]:
    """The best of `arms` over fastrnn, by workload and setting."""
    found, several = {}, len({row["threads"] for row in rows}) > 1
    for (name, threads), group in grouped(rows, "workload", "threads").items():
        theirs = [group[arm][key] for arm in arms if group.get(arm, {}).get(key)]
        if theirs and group["fastrnn"].get(key):
            found[f"{name}, {on(threads)}" if several else name] = (
                min(theirs) / group["fastrnn"][key]
            )
    return found


def _judge(what: str, values: dict[str, float], least: float = 0, most: float = 0) -> Lines:
    """By the worst of `values`."""
    if values:
        where = (max if most else min)(values, key=values.__getitem__)
        holds = values[where] <= most if most else values[where] >= least
        found = f"{values[where]:.2f}" + (f" ({where})" if where else "")
        yield [what, f"≤ {most:g}" if most else f"≥ {least:g}", found, "yes" if holds else "**no**"]


def _inverse(values: dict[str, float]) -> dict[str, float]:
    return {name: 1 / value for name, value in values.items()}


def _cpu(results: Results) -> Lines:
    for what, names in (("workload", WORKLOADS), ("odd shape", ODD)):
        yield from _judge(
            f"speed over plain, worst {what}", ratios(eager(results, names), ["plain"]), 1
        )
    for threads in sorted({row["threads"] for row in results["timings"]}):
        rows = [row for row in eager(results, _AVERAGED) if row["threads"] == threads]
        if len(found := ratios(rows, RESETTING)) == len(_AVERAGED):
            what = f"speed over the best that resets, mean on {on(threads)}"
            yield from _judge(what, {"": statistics.geometric_mean(found.values())}, 2.5)
    tiny = _inverse(ratios(eager(results, TINY), ["plain"]))
    yield from _judge("time over plain, worst tiny call", tiny, most=1)


def _gpu(results: Results) -> Lines:
    rows = [row for row in eager(results) if row["precision"] == "tf32"]
    for name, (over_plain, over_loop) in _ON_A_GPU.items():
        own = [row for row in rows if row["workload"] == name]
        for what, arm, key, least in (
            ("device speed over plain", "plain", "device_ms", over_plain),
            ("speed over the segment loop", "segment_loop", "median_ms", over_loop),
        ):
            yield from _judge(what, ratios(own, [arm], key), least)
    worst = ratios(rows, ["plain"], "device_ms")
    yield from _judge("device speed over plain, worst workload", worst, 1)
    yield from _judge("speed over TorchRL, worst workload", ratios(rows, ["torchrl"]), 1)


def _everywhere(results: Results) -> Lines:
    grown = {
        (name, key): value for name, row in growth(results).items() for key, value in row.items()
    }
    done = {name: max(v, 1 / v) for (name, key), v in grown.items() if "done" in key}
    yield from _judge("time between done rates of 0 and 0.5", done, most=1.1)
    for what in ("time", "memory"):
        found = {f"{n}, {key[-1]}": v for (n, key), v in grown.items() if f"{what}, 10" in key}
        yield from _judge(f"{what} for each position at ten times the size", found, most=1.25)

    rows = [row for row in eager(results) if row["precision"] == results["timings"][0]["precision"]]
    yield from _judge("memory over plain", _inverse(ratios(rows, ["plain"], "peak_mib")), most=1.1)
    peaks = {
        (row["of"], row["value"]): row["peak_mib"]
        for row in results.get("sweeps", [])
        if row["arm"] == "fastrnn" and row["axis"] == "H" and row["peak_mib"]
    }
    jumps = {n: v / peaks[n, 256] for (n, h), v in peaks.items() if h == 257 and (n, 256) in peaks}
    yield from _judge("memory at H=257 over H=256", jumps, most=1.1)

    firsts = [row for row in results.get("first_calls", []) if row["arm"] == "fastrnn"]
    for row in firsts:
        compiles = row["cache"] == "empty" and "gpu" in results["machine"]
        what = f"first call's extra seconds, cache {row['cache']}"
        yield from _judge(what, {"": row["seconds"]}, most=5 if compiles else 0.5)
