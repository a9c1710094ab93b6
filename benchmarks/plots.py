"""Plots of the results of `benchmarks.run`."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.tables import Results, label
from benchmarks.workloads import SWEEPS, SWEPT, named

_COLOURS = {
    "fastrnn": "#0072b2",
    "plain": "#999999",
    "segment_loop": "#e69f00",
    "split_and_pad": "#009e73",
}


def sweeps(results: Results, path: Path) -> None:
    """Draws each arm's time as one of the done rate, B, T and H changes."""
    figure = Figure(figsize=(12, 5.6), layout="constrained")
    grid = figure.subplots(len(SWEPT), len(SWEEPS))
    for panels, name in zip(grid, SWEPT, strict=True):
        for panel, (axis, values) in zip(panels, SWEEPS.items(), strict=True):
            rows = [r for r in results["sweeps"] if (r["of"], r["axis"]) == (name, axis)]
            for arm, colour in _COLOURS.items():
                points = {row["value"]: row["median_ms"] for row in rows if row["arm"] == arm}
                panel.plot([*points], [*points.values()], ".-", color=colour, label=label(arm))
            if axis == "done":
                panel.set_xscale("symlog", linthresh=values[1], linscale=0.5)
                panel.set_ylim(bottom=0)
            else:
                panel.set(xscale="log", yscale="log")
            ticks = [value for value in values if value - 1 not in values]
            panel.set_xticks(ticks, [str(tick) for tick in ticks], fontsize=8)
            panel.xaxis.set_minor_locator(NullLocator())
            panel.set_xlabel("done rate" if axis == "done" else axis)
        panels[0].set_ylabel(f"{named(name).cell}, ms")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=90)
