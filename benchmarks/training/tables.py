"""The training benchmark's saved results, as Markdown."""

from typing import Any

Rows = list[dict[str, Any]]


def of(results: dict[str, Any]) -> dict[str, str]:
    makers = {"timings": _timings, "counts": _counts, "soaks": _soaks}
    return {
        kind: _markdown(make(results[kind])) for kind, make in makers.items() if kind in results
    }


def _timings(rows: Rows) -> list[list[str]]:
    stock = {(r["workload"], r["threads"]): r for r in rows if r["arm"] == "stock"}
    lines = [["workload", "threads", "arm", "it/s", "over stock", "act", "record", "update"]]
    for row in rows:
        rate, base = row["iterations_a_second"], stock.get((row["workload"], row["threads"]))
        ratio = f"{rate / base['iterations_a_second']:.2f}x" if base else "-"
        phases = [f"{ms:.2f}" if ms < 10 else f"{ms:.0f}" for ms in row["ms"].values()]
        lines.append([row["workload"], row["threads"], row["arm"], f"{rate:.3g}", ratio, *phases])
    return lines


def _counts(rows: Rows) -> list[list[str]]:
    keys = "ops", "reads", "layer_calls"
    lines = [[row["workload"], row["arm"], *(f"{row[key]:.0f}" for key in keys)] for row in rows]
    return [["workload", "arm", "ops", "host reads", "recurrent layer calls"], *lines]


def _soaks(rows: Rows) -> list[list[str]]:
    header = ["workload", "iterations", "MiB after a tenth", "after half", "at the end"]
    return [header] + [
        [row["workload"], f"{row['iterations']:,}", *(f"{row['mib'][i]:.1f}" for i in (0, 4, -1))]
        for row in rows
    ]


def _markdown(lines: list[list[str]]) -> str:
    rule = ["---" if title in ("workload", "arm") else "--:" for title in lines[0]]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in [lines[0], rule, *lines[1:]])
