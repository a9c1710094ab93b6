"""The few figures that a run prints last, and whatever went wrong."""

from benchmarks import tables
from benchmarks.frameworks import workloads as frameworks
from benchmarks.tables import Results, Row, markdown, number, ratio
from fastrnn._bench.arms import RESETTING

AGENT_ARMS = {"fastrnn": "graphed", "fastrnn, eager": "eager", "stock": "stock"}
_MOST_PROBLEMS, _LINE_LENGTH = 16, 240  # so that all of it fits the end of a terminal or a CI log


def of(results: Results, training: Results, names: list[str]) -> str:
    return tables.titled(
        {
            "Worst error against float64": tables.errors(results),
            "Layers: our speed over torch's, which is cuDNN on a GPU": _layers(results, names),
            "Agents: iterations a second": _agents(training),
            "Adapters: our speed over the framework's": frameworks.table(results),
            "Problems": _problems(results, training),
        }
    )


def _layers(results: Results, names: list[str]) -> str:
    """Tabulates the layers' speeds in the first precision, on the most threads."""
    rows = tables.eager(results, names)
    rows = [row for row in rows if row["precision"] == rows[0]["precision"]]
    found = {(r["workload"], r["arm"]): r for r in sorted(rows, key=lambda row: row["threads"])}
    on_gpu, lines = "gpu" in results["machine"], []
    for name, arm in sorted(found, key=lambda key: names.index(key[0])):
        if arm.startswith("fastrnn"):
            ours, plain = found[name, arm], found.get((name, "plain"), {})
            loops = [found[name, loop]["median_ms"] for loop in RESETTING if (name, loop) in found]
            line = [name, tables.served(ours), *_beside(ours, plain, "median_ms")]
            line.append(ratio(min(loops, default=None), ours["median_ms"]))
            lines.append(line + _beside(ours, plain, "device_ms") * on_gpu)
    header = ["workload", "arm", "wall, ms", "over plain", "over the best that resets"]
    return markdown(header + ["device, ms", "over plain"] * on_gpu, lines)


def _beside(ours: Row, theirs: Row, key: str) -> list[str]:
    return [number(ours[key]) if key in ours else "-", ratio(theirs.get(key), ours.get(key))]


def _agents(training: Results) -> str:
    rates: dict[str, dict[str, float]] = {}
    routes: dict[str, set[str]] = {}
    for row in training.get("training", []):
        rates.setdefault(row["workload"], {})[row["arm"]] = row["iterations_a_second"]
        routes.setdefault(row["workload"], set()).update(filter(None, [row.get("route")]))
    lines = [
        [name, "; ".join(sorted(routes[name])) or "-"]
        + [number(found[arm]) if arm in found else "-" for arm in AGENT_ARMS]
        + [ratio(found.get(arm), found.get("stock")) for arm in AGENT_ARMS if arm != "stock"]
        for name, found in rates.items()
    ]
    titles = [*AGENT_ARMS.values(), "graphed over stock", "eager over stock"]
    table = markdown(["agent", "route", *titles], lines)
    if lines and "gpu" not in training["machine"]:
        return f"{table}\n\nThe CPU has no graphs, so both of ours ran eagerly."
    return table


def _problems(results: Results, training: Results) -> str:
    lines = [f"{name}: {outcome}" for name, outcome in results["jobs"].items() if outcome != "ok"]
    lines += results.get("warnings", [])
    lines += map("training {workload} ({arm}): {error}".format_map, training.get("failures", []))
    where = "{arm} on {workload} in {precision}".format_map
    lines += [f"{where(row)}: {row['failure']}" for row in results.get("failures", [])]
    lines += [
        f"{where(row)} has only a wall time: {row['no_graph']}"
        for row in results["timings"]
        if "no_graph" in row and row["arm"] != "segment_loop"  # which never has a graph
    ]
    lines.sort(key=lambda line: "not run" in line)
    if len(lines) > _MOST_PROBLEMS:
        lines[_MOST_PROBLEMS:] = [f"and {len(lines) - _MOST_PROBLEMS} more, in results.json"]
    return "\n".join(f"- {line[:_LINE_LENGTH]}" for line in lines)
