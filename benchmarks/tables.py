"""Tables of the results of `benchmarks.run`, in Markdown. A table with no results is empty."""

import math
from collections.abc import Iterable
from typing import Any

from benchmarks.workloads import WORKLOADS, named
from fastrnn._bench.calls import PRECISIONS
from fastrnn._bench.timing import Row

Results = dict[str, Any]


def markdown(header: list[str], lines: list[list[str]], text_columns: int = 1) -> str:
    """Formats a table, with the columns after the first `text_columns` aligned on the right."""
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *lines)) if lines else ""


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def ratio(theirs: float | None, ours: float | None) -> str:
    """Formats a baseline's time or memory divided by ours. A loss is in bold."""
    if not (theirs and ours):
        return "-"
    return f"**{theirs / ours:.2f}x**" if theirs < ours else f"{theirs / ours:.2f}x"


def label(arm: str) -> str:
    return arm.replace("_", " ")


def grouped(rows: Iterable[Row], *keys: str) -> dict[tuple[Any, ...], dict[str, Row]]:
    """Groups rows by `keys`, and then by arm. Groups without fastrnn's arm are dropped."""
    groups: dict[tuple[Any, ...], dict[str, Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(key) for key in keys), {})[row["arm"]] = row
    return {key: arms for key, arms in groups.items() if "fastrnn" in arms}


def ratios(rows: list[Row], arms: Iterable[str]) -> dict[str, float]:
    """Returns our speed over the fastest of `arms`, by workload and, if they vary, threads."""
    found, several = {}, len({row["threads"] for row in rows}) > 1
    for (name, threads), group in grouped(rows, "workload", "threads").items():
        if theirs := [group[arm]["median_ms"] for arm in arms if arm in group]:
            key = f"{name}, {on(threads)}" if several else name
            found[key] = min(theirs) / group["fastrnn"]["median_ms"]
    return found


def served(row: Row) -> str:
    """Names one of our arms, with its route if it ran on a GPU."""
    route = row.get("route", "")
    return label(row["arm"]) + (f" ({route})" if route and not route.startswith("cpu") else "")


def times(results: Results, rows: list[Row], key: str = "median_ms") -> str:
    """Tabulates our time, and each baseline's time divided by it."""
    rows = [row for row in rows if row.get(key)]
    gpu = "gpu" in results["machine"]
    setting, baselines = "precision" if gpu else "threads", _baselines(rows)
    lines = []
    for (name, value), arms in grouped(rows, "workload", setting).items():
        ours = arms["fastrnn"][key]
        line = [name, str(value), *[arms["fastrnn"].get("route", "")] * gpu, number(ours)]
        line.append(f"{named(name).operations / ours / 1e6:,.0f}")
        lines.append(line + [_ratio(arms, arm, key) for arm in baselines])
    header = ["workload", setting, *["route"] * gpu, "fastrnn, ms", "GFLOP/s"]
    return markdown(header + [label(arm) for arm in baselines], lines)


def memory(rows: list[Row]) -> str:
    """Tabulates peak memory on the most threads. Below a megabyte, it is too coarse to compare."""
    rows = [row for row in rows if row.get("peak_mib") and row["precision"] == rows[0]["precision"]]
    rows, baselines = sorted(rows, key=lambda row: row["threads"]), _baselines(rows)
    lines = [
        [name, number(arms["fastrnn"]["peak_mib"])]
        + [_ratio(arms, arm, "peak_mib") for arm in baselines]
        for (name,), arms in grouped(rows, "workload").items()
        if arms["fastrnn"]["peak_mib"] >= 1
    ]
    return markdown(["workload", "fastrnn, MiB", *map(label, baselines)], lines)


def growth(results: Results) -> dict[str, dict[str, float]]:
    """Returns each variant's time and memory over its workload's, for the same amount of work."""
    rows = {(row["of"], row["axis"]): row for row in results.get("scaling", [])}
    found: dict[str, dict[str, float]] = {}
    for (name, axis), row in rows.items():
        base = rows.get((name, "base"))
        if base and axis == "done":
            found.setdefault(name, {})["time, half done"] = row["min_ms"] / base["min_ms"]
        elif base and axis != "base":
            for what, key in (("time", "median_ms"), ("memory", "peak_mib")):
                if base[key]:
                    found.setdefault(name, {})[f"{what}, 10 {axis}"] = row[key] / base[key] / 10
    return found


def scaling(results: Results) -> str:
    found = growth(results)
    columns = list(dict.fromkeys(key for row in found.values() for key in row))
    lines = [
        [name, *(f"{row[key]:.2f}" if key in row else "-" for key in columns)]
        for name, row in found.items()
    ]
    return markdown(["workload", *columns], lines)


def errors(results: Results) -> str:
    """Tabulates the workload furthest from float64, for each of our backends and precisions."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in results.get("parity", []) + results["timings"]:
        if row["arm"].startswith("fastrnn") and "error" in row:
            groups.setdefault((row["arm"], row["precision"]), []).append(row)
    lines = []
    for (_, precision), rows in sorted(groups.items()):
        worst = max(rows, key=lambda row: (math.isnan(row["error"]), row["error"]))
        error, limit = worst["error"], PRECISIONS[precision]
        found = f"{error:.1e}" if error <= limit else f"**{error:.1e}**"
        count = len({row["workload"] for row in rows})
        lines.append(
            [served(worst), precision, found, f"{limit:.0e}", worst["workload"], str(count)]
        )
    return markdown(["arm", "precision", "error", "limit", "on", "workloads checked"], lines)


def kernels(results: Results) -> str:
    lines = [
        [row["workload"], served(row), str(row["launches"]), f"`{name}`", f"{us:,}"]
        for row in results.get("kernels", [])
        for name, us in row["us"].items()
    ]
    return markdown(["workload", "arm", "launches of all kernels", "kernel", "µs"], lines)


def first_calls(results: Results) -> str:
    lines = [
        [served(row), row["workload"], row["cache"], f"{row['seconds']:.3f}"]
        for row in results.get("first_calls", [])
    ]
    return markdown(["arm", "workload", "kernel cache", "extra seconds"], lines)


def eager(results: Results, names: Iterable[str] = WORKLOADS) -> list[Row]:
    names = set(names)
    return [r for r in results["timings"] if r["workload"] in names]


def titled(parts: dict[str, str]) -> str:
    return "\n\n".join(f"{title}:\n\n{text}" for title, text in parts.items() if text)


def on(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"


def _baselines(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(row["arm"] for row in rows if row["arm"] != "fastrnn"))


def _ratio(arms: dict[str, Row], arm: str, key: str) -> str:
    return ratio(arms.get(arm, {}).get(key), arms["fastrnn"][key])
