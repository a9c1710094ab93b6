"""Plots of the results of `benchmarks.run`."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.tables import Results, eager, grouped, label, on, ratios
from benchmarks.workloads import SWEEPS, SWEPT, named
from fastrnn._bench.arms import RESETTING

_COLOURS = {
    "fastrnn": "#0072b2",
    "plain": "#999999",
    "segment_loop": "#e69f00",
    "split_and_pad": "#009e73",
}


def headline(results: Results, path: Path) -> None:
    """Our speed over the best baseline that resets, and over the plain layer, which does not."""
    rows = eager(results)
    rows = [row for row in rows if row["precision"] == rows[0]["precision"]]
    counts = sorted({row["threads"] for row in rows})
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, len(counts), sharex=True, sharey=True, squeeze=False)[0]
    for panel, threads in zip(panels, counts, strict=True):
        own = [row for row in rows if row["threads"] == threads]
        names = [name for (name,) in grouped(own, "workload")]
        for offset, arms, colour, text in (
            (-0.2, (*RESETTING, "torchrl"), "fastrnn", "over the fastest baseline that resets"),
            (0.2, ("plain",), "plain", "over torch's layer with no resets"),
        ):
            speeds = ratios(own, arms)
            places = [names.index(name) + offset for name in speeds]
            bars = panel.barh(places, [*speeds.values()], 0.4, color=_COLOURS[colour], label=text)
            panel.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_yticks(range(len(names)), names)
        machine = results["machine"]
        title = machine.get("gpu") or f"{machine['cpu']}, {on(threads)}"
        panel.set_title(title, fontsize=10)
        panel.set(xlabel="fastrnn's speed; left of the line is a loss", xmargin=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=110)


def sweeps(results: Results, path: Path) -> None:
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
