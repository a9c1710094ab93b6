"""The networks and rollouts that are measured, and the table of their results."""

from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.frameworks.setups import Sizes
from benchmarks.tables import Results, Row, markdown, number, ratio

EAGER = "fastrnn, eager"  # an arm on a GPU, where "fastrnn" is graphed


class Workload(NamedTuple):
    framework: str
    sizes: Sizes  # on a CPU
    on_gpu: dict[str, int]  # the sizes that differ there
    keywords: dict[str, Any] = {}  # noqa: RUF012, since nothing changes it

    @property
    def has_graphs(self) -> bool:
        return self.framework != "sb3" and self.keywords.get("algorithm") != "Distillation"


WORKLOADS = {
    "rsl_rl-legged": Workload("rsl_rl", Sizes(512, 24, 256), {"environments": 4096}),
    "rsl_rl-gear": Workload(
        "rsl_rl",
        Sizes(16, 256, 256, layers=2, mlp=(256, 128, 64)),
        {"environments": 256, "steps": 512},
    ),
    "rsl_rl-short": Workload("rsl_rl", Sizes(64, 64, 128, ends=0.02), {"environments": 4096}),
    "rsl_rl-distillation": Workload(
        "rsl_rl",
        Sizes(128, 60, 256, window=15),
        {"environments": 4096},
        {"algorithm": "Distillation"},
    ),
    "rl_games": Workload(
        "rl_games",
        Sizes(512, 8, 256, layers=2, mlp=(256, 128, 64), minibatches=2),
        {"environments": 1024, "steps": 32, "minibatches": 8},
    ),
    "sb3": Workload("sb3", Sizes(8, 128, 256, epochs=10), {"epochs": 2}),
}


def table(results: Results) -> str:
    lines, rows = [], results.get("frameworks", [])
    later: dict[str, Callable[[Row], Any]] = {  # columns that only some runs have
        "eager speed": lambda row: (
            EAGER in row and ratio(*(row[a]["update_ms"] for a in ("stock", EAGER)))
        ),
        "Python around a replay, ms": lambda row: "python_ms" in row and number(row["python_ms"]),
        "route": lambda row: row.get("route"),
    }
    later = {title: cell for title, cell in later.items() if any(map(cell, rows))}
    for row in rows:
        ours, stock = row["fastrnn"], row["stock"]
        line = [row["workload"], number(stock["update_ms"]), number(ours["update_ms"])]
        line += [ratio(stock[key], ours[key]) for key in ("update_ms", "rollout_ms")]
        line += [number(arm["peak_mib"]) if arm["peak_mib"] else "-" for arm in (stock, ours)]
        lines.append(
            [*line, f"{row['difference']:.0e}", *(cell(row) or "-" for cell in later.values())]
        )
    header = ["workload", "stock's update, ms", "ours, ms", "update speed", "rollout speed"]
    return markdown([*header, "stock's peak, MiB", "ours, MiB", "weights differ by", *later], lines)
