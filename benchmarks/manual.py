"""The manual's tables, made from the results that are kept in benchmarks/results."""

import math
import statistics
from collections.abc import Iterable

from benchmarks import tables
from benchmarks.frameworks import workloads as frameworks
from benchmarks.tables import Results, Row, eager, grouped, markdown, number
from benchmarks.workloads import ODD, TINY, named
from fastrnn._bench.arms import RESETTING

_ADAPTED = {"rsl_rl": "rsl_rl", "rl_games": "rl_games", "sb3": "sb3-contrib"}


def headline(layers: Results, agents: Results, adapters: Results) -> str:
    """Returns the README's table: the range of each kind of speed, on one thread."""
    rows = [row for row in eager(layers) if row["threads"] == 1]
    lines = [
        [
            "a layer",
            "the fastest loop that resets torch's",
            tables.ratios(rows, RESETTING).values(),
        ],
        ["a layer", "torch's, with no resets", tables.ratios(rows, ["plain"]).values()],
    ]
    speeds: dict[tuple[str, str], list[float]] = {}
    for (name, threads), arms in grouped(agents["training"], "workload", "threads").items():
        if threads == 1:
            key = f"{name.partition(',')[0].upper()} training", "skrl"
            speeds.setdefault(key, []).append(statistics.median(_over_stock(arms, "fastrnn")))
    for row in adapters["frameworks"]:
        key = "an update", _ADAPTED[frameworks.WORKLOADS[row["workload"]].framework]
        speeds.setdefault(key, []).append(statistics.median(_rounds(row, "update")))
    lines += [[*key, found] for key, found in speeds.items()]
    cells = [[what, baseline, f"{_span(found)}x"] for what, baseline, found in lines]
    return markdown(["what", "compared with", "speed"], cells, text_columns=2)


def layers(results: Results) -> str:
    """Returns each workload's speeds and memory, and a summary of the other shapes."""
    groups = grouped(eager(results), "workload", "threads")
    counts = sorted({threads for _, threads in groups})
    lines = []
    for name in dict.fromkeys(name for name, _ in groups):
        line = [name, _shape(name), number(groups[name, counts[0]]["fastrnn"]["median_ms"])]
        for threads in counts:
            line += [_speed(groups[name, threads], arms) for arms in (["plain"], RESETTING)]
        arms = groups[name, counts[-1]]
        lines.append([*line, f"{arms['plain']['peak_mib'] / arms['fastrnn']['peak_mib']:.2f}"])
    header = ["workload", "shape", f"ms, {tables.on(counts[0])}"]
    header += [f"{arm}, {tables.on(threads)}" for threads in counts for arm in ("plain", "loops")]
    parts = [markdown([*header, "memory"], lines, text_columns=2)]
    if odd := tables.ratios(eager(results, ODD + TINY), ["plain"]):
        parts.append(
            f"On odd shapes and tiny calls, the speed over plain is {_span(odd.values())}. "
            f"The least gain is on {min(odd, key=odd.__getitem__)}."
        )
    growth = tables.growth(results).values()
    if tenfold := [10 * row[key] for row in growth for key in ("time, 10 B", "time, 10 T")]:
        parts.append(f"Ten times B or T takes {_span(tenfold)} times as long.")
    return "\n\n".join(parts)


def scans(results: Results) -> str:
    """Returns the speed of each other cell over our GRU, and that of `scan` over a loop."""
    shapes: dict[str, dict[str, Row]] = {}
    for row in results["scans"]:
        shapes.setdefault(f"T={row['steps']}, B={row['rows']}", {})[row["arm"]] = row
    baselines = dict.fromkeys(["LSTM", "MinGRU", "LRU"], "our GRU") | {"scan": "a loop in torch"}
    lines = []
    for arm, baseline in baselines.items():
        found = [(rows[arm]["speed"], *rows[arm]["quartiles"]) for rows in shapes.values()]
        lines.append([f"`{arm}`", baseline, *(f"{x:.2f}±{(b - a) / 2:.2f}" for x, a, b in found)])
    shares = _span(rows["scan"]["share_of_copy"] for rows in shapes.values())
    return (
        f"{markdown(['what', 'compared with', *shapes], lines, text_columns=2)}\n\n"
        f"`scan` moves its bytes at {shares} times the speed of a plain copy."
    )


def agents(results: Results) -> str:
    """Returns each agent's speed over skrl's, beside that of skrl's agent with other models."""
    arms = {"fastrnn": "our agent", "stock, mixin models": "stock with our mixin"}
    arms["stock, no memory"] = "stock with no recurrent layer"
    lines = [
        [name, str(threads), number(rows["fastrnn"]["iterations_a_second"])]
        + [_median(_over_stock(rows, arm)) if arm in rows else "-" for arm in arms]
        for (name, threads), rows in grouped(results["training"], "workload", "threads").items()
    ]
    return markdown(["workload", "threads", "our iterations a second", *arms.values()], lines)


def adapters(results: Results) -> str:
    """Returns each adapter's speed and memory over its framework's."""
    lines = []
    for row in results["frameworks"]:
        sizes = frameworks.WORKLOADS[row["workload"]].sizes
        network = f"{sizes.layers}x{sizes.hidden}", f"{sizes.environments}x{sizes.steps}"
        speeds = [_median(_rounds(row, phase)) for phase in ("update", "rollout")]
        memory = row["stock"]["peak_mib"] / row["fastrnn"]["peak_mib"]
        lines.append([row["workload"], *network, *speeds, f"{memory:.2f}"])
    header = ["workload", "LSTM layers x units", "environments x steps", "update", "rollout"]
    worst = max(row["difference"] for row in results["frameworks"])
    return (
        f"{markdown([*header, 'memory'], lines)}\n\n"
        f"After one update, the weights differ by at most {worst:.0e} of the distance they moved."
    )


def counts(results: Results) -> str:
    """Returns each workload's launches on CUDA, with every count that some card has."""
    lines = []
    for name in next(iter(results["counts"].values())):
        found = [card[name] for card in results["counts"].values()]
        cells = [sorted({each[key] for each in found}) for key in ("launches", "spills")]
        lines.append([name, _shape(name), *(" or ".join(map(str, cell)) for cell in cells)])
    table = markdown(["workload", "shape", "launches", "spills"], lines, text_columns=2)
    return (
        f"{table}\n\nCounted for {' and '.join(results['counts'])}, at commit {results['commit']}."
    )


def _shape(name: str) -> str:
    """Writes a workload as `fastrnn bench --shape` takes it."""
    w = named(name)
    words = [w.cell, f"B={w.rows}", f"T={w.steps}", f"I={w.inputs}", f"H={w.hidden}"]
    words += [f"layers={w.layers}"] * (w.layers > 1) + ["forward"] * (not w.backward)
    return f"`{','.join(words)}`"


def _speed(arms: dict[str, Row], baselines: Iterable[str]) -> str:
    """Formats our speed over the fastest baseline. The two relative spreads add in quadrature."""
    ours = arms["fastrnn"]
    theirs = min((arms[arm] for arm in baselines if arm in arms), key=lambda row: row["median_ms"])
    speed = theirs["median_ms"] / ours["median_ms"]
    spread = math.hypot(*(row["iqr_ms"] / row["median_ms"] / 2 for row in (ours, theirs)))
    return f"{speed:.2f}±{speed * spread:.2f}"


def _over_stock(arms: dict[str, Row], arm: str) -> list[float]:
    """Returns an agent's speed over skrl's in each round."""
    return [a / b for a, b in zip(arms[arm]["rounds"], arms["stock"]["rounds"], strict=True)]


def _rounds(row: Row, phase: str) -> list[float]:
    """Returns an adapter's speed over its framework's in each round."""
    theirs, ours = (row[arm]["rounds"][f"{phase}_ms"] for arm in ("stock", "fastrnn"))
    return [a / b for a, b in zip(theirs, ours, strict=True)]


def _median(values: list[float]) -> str:
    low, median, high = statistics.quantiles(values * 2, n=4)  # twice, as it needs two values
    return f"{median:.2f}±{(high - low) / 2:.2f}"


def _span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{value:.1f}" for value in (ordered[0], ordered[-1])))
