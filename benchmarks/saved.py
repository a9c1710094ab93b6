"""All the results of a run, as text: to read, and to keep."""

import json
from pathlib import Path

from benchmarks import tables
from benchmarks.frameworks import workloads as frameworks
from benchmarks.tables import Results, Row
from benchmarks.training import tables as training


def summary(results: Results) -> str:
    """Returns a table of everything that was measured."""
    if "training" in results:
        return "\n\n".join(training.of(results).values())
    rows = results["timings"]
    parts = {
        "Worst error against float64": tables.errors(results),
        "Wall time, and each baseline's over it": tables.times(results, rows),
        "Device time, of a graph's replay": tables.times(results, rows, "device_ms"),
        "The kernels that take longest": tables.kernels(results),
        "Peak memory": tables.memory(rows),
        "Growth, for the same amount of work": tables.scaling(results),
        "First call": tables.first_calls(results),
        "Adapters": frameworks.table(results),
    }
    return tables.titled(parts)


def dumps(results: Results) -> str:
    """Writes JSON with one line for each result, so that two runs can be compared by eye."""

    def dump(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(json.dumps(row) for row in value) + "\n]"
        return json.dumps(value, indent=1)

    return "{\n" + ",\n".join(f'"{key}": {dump(value)}' for key, value in results.items()) + "\n}\n"


def read_rows(path: Path) -> Results:
    """Reads every result that a job finished writing, by part, even if the job hung later."""
    parts: dict[str, list[Row]] = {}
    for line in path.read_text().split("\n")[:-1] if path.exists() else []:
        row = json.loads(line)
        parts.setdefault(row.pop("part"), []).append(row)
    return merged([parts])


def merged(runs: list[Results]) -> Results:
    """Joins several runs into one. A later timing of the same call updates the earlier one."""
    results: Results = {}
    for run in runs:
        for key, value in run.items():
            if key in results and key != "machine":
                value = results[key] + value if isinstance(value, list) else results[key] | value
            results[key] = value
    timings: dict[tuple[object, ...], Row] = {}
    for row in results.get("timings", []):
        call = tuple(row.get(key) for key in ("workload", "arm", "threads", "precision"))
        timings[call] = timings.get(call, {}) | row
    return results | {"timings": [*timings.values()]}
