"""All the results of a run, as text: to read, and to keep."""

import json

from benchmarks import tables, targets
from benchmarks.tables import Results
from benchmarks.training import tables as training


def summary(results: Results) -> str:
    """Everything that was measured."""
    if "training" in results:
        return "\n\n".join(training.of(results).values())
    rows = [row for row in results["timings"] if not row.get("graphed")]
    graphed = [row for row in results["timings"] if row.get("graphed")]
    parts = {
        "Wall time, and each baseline's over it": tables.times(results, rows),
        "Device time": tables.times(results, rows, "device_ms"),
        "Replayed as a graph": tables.times(results, graphed),
        "Peak memory": tables.memory(rows),
        "Growth, for the same amount of work": tables.scaling(results),
        "First call": tables.first_calls(results),
        "Ceilings": tables.ceilings(results),
        "Targets": targets.table(results) if results.get("ceilings") else "",
    }
    return "\n\n".join(f"{title}:\n\n{text}" for title, text in parts.items() if text)


def dumps(results: Results) -> str:
    """JSON with a line for each result, so that two runs can be compared by eye."""

    def dump(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(json.dumps(row) for row in value) + "\n]"
        return json.dumps(value, indent=1)

    return "{\n" + ",\n".join(f'"{key}": {dump(value)}' for key, value in results.items()) + "\n}\n"
