"""The training benchmark's saved results, as Markdown."""

from benchmarks.tables import Results, Row, markdown, number, served


def of(results: Results) -> dict[str, str]:
    makers = {
        "training": _timings,
        "counts": _counts,
        "python": _python,
        "soaks": _soaks,
        "failures": _failures,
    }
    return {kind: make(results[kind]) for kind, make in makers.items() if kind in results}


def _timings(rows: list[Row]) -> str:
    stock = {(row["workload"], row["threads"]): row for row in rows if row["arm"] == "stock"}
    lines = []
    for row in rows:
        rate, base = row["iterations_a_second"], stock.get((row["workload"], row["threads"]))
        ratio = f"{rate / base['iterations_a_second']:.2f}x" if base else "-"
        phases = map(number, row["ms"].values())
        lines.append([_title(row), str(row["threads"]), number(rate), ratio, *phases])
    return markdown(["", "threads", "it/s", "over stock", "act", "record", "update"], lines)


def _counts(rows: list[Row]) -> str:
    keys = "ops", "reads", "layer_calls"
    lines = [[_title(row), *(f"{row[key]:,.0f}" for key in keys)] for row in rows]
    return markdown(["", "ops", "host reads", "recurrent layer calls"], lines)


def _python(rows: list[Row]) -> str:
    lines = [[row["workload"], number(row["ms"])] for row in rows]
    return markdown(["", "Python of a graphed iteration, ms"], lines)


def _soaks(rows: list[Row]) -> str:
    lines = [
        [row["workload"], f"{row['iterations']:,}", *(f"{row['mib'][i]:.1f}" for i in (0, 4, -1))]
        for row in rows
    ]
    return markdown(["", "iterations", "MiB after a tenth", "after half", "at the end"], lines)


def _failures(rows: list[Row]) -> str:
    return "\n".join(f"{_title(row)} failed with {row['error']}" for row in rows)


def _title(row: Row) -> str:
    return f"{row['workload']}: {served(row)}"
