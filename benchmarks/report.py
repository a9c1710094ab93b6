"""Turns saved results into a table: `python -m benchmarks.report RESULTS.json`."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.workloads import WORKLOADS


def table(timings: list[dict[str, Any]]) -> str:
    """Our median time, and each baseline's over it: above 1, fastrnn is faster."""
    baselines = list(dict.fromkeys(row["arm"] for row in timings if row["arm"] != "fastrnn"))
    groups: dict[tuple[int, str], dict[str, float]] = {}
    for row in timings:
        groups.setdefault((row["threads"], row["workload"]), {})[row["arm"]] = row["median_ms"]
    header = [
        "workload",
        "threads",
        "fastrnn, ms",
        "GFLOP/s",
        *(b.replace("_", " ") for b in baselines),
    ]
    lines = [header, ["---", *["--:"] * (len(header) - 1)]]
    for (threads, name), times in groups.items():
        if (ours := times.get("fastrnn")) is not None:
            rate = WORKLOADS[name].operations / ours / 1e6
            ratios = [f"{times[arm] / ours:.2f}x" if arm in times else "-" for arm in baselines]
            lines.append([name, str(threads), f"{ours:.2f}", f"{rate:.0f}", *ratios])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    print(table(json.loads(Path(sys.argv[1]).read_text())["timings"]))
