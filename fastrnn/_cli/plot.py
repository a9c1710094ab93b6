"""`fastrnn plot`: draws the learning curves of runs."""

import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from fastrnn._cli import episodes, folder, refusing, tables
from fastrnn._cli.settings import SECTION, Settings
from fastrnn._files import write_whole

Curve = Sequence[tuple[int, float]]

_FORMATS = (".png", ".svg", ".pdf")
_CREATOR = (
    "the fastrnn command"  # in a file's metadata, which tells that a later plot may replace it
)
_PANELS: dict[str, Callable[[Path], Curve]] = {
    "mean return while exploring": lambda path: episodes.curve(path / folder.EPISODES),
    "mean return in evaluation": lambda path: tables.returns(path / folder.EVALUATIONS),
}
# Keys that leave a run's training as it is.
_IDLE_KEYS = (
    *("seed", "agent.experiment", "trainer.disable_progressbar"),
    *(f"{SECTION}.{key}" for key in ("eval_every", "eval_episodes", "vectorization")),
)
_MOST_KEYS_IN_A_LABEL = 3


class Group(NamedTuple):
    """Runs that differ only in their seed."""

    settings: Settings
    paths: list[Path]


def run(paths: list[Path], out: Path) -> int:
    with refusing():
        if out.suffix.lower() not in _FORMATS:
            raise ValueError(f"expected --out to end in one of {[*_FORMATS]}, found {out}")
        if out.exists() and _CREATOR.encode() not in out.read_bytes():
            raise ValueError(f"{out} exists, and is no plot of fastrnn's: give another --out")
        runs = {run.resolve(): run for path in paths for run in folder.runs_in(path) or [path]}
        groups: list[Group] = []
        for path in runs.values():
            settings = folder.settings(path)
            if same := [group for group in groups if _keys(group.settings) == _keys(settings)]:
                same[0].paths.append(path)
            else:
                groups.append(Group(settings, [path]))
        if not any(read(path) for path in runs.values() for read in _PANELS.values()):
            raise ValueError(f"nothing to plot: no episode has ended in {paths[0]}")
        draw(groups, out)
    for group, label in zip(groups, _labels(groups), strict=True):
        print(f"{label}:", *group.paths)
    print(f"saved {out}")
    return 0


def draw(groups: list[Group], out: Path) -> None:
    """Draws each group's median and range. Evaluations, if there are any, get a panel too."""
    panels = {
        name: [[*filter(None, map(read, group.paths))] for group in groups]
        for name, read in _PANELS.items()
    }
    shown = [name for i, name in enumerate(panels) if i == 0 or any(panels[name])]
    figure = Figure(figsize=(7, 1 + 3 * len(shown)), layout="constrained")
    column = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    lines = {}
    for name, axes in zip(shown, column, strict=True):
        axes.set_ylabel(name)
        axes.grid(alpha=0.3)
        for number, curves in enumerate(panels[name]):
            if curves:
                at, median, least, most = summary(curves)
                style = {"color": f"C{number}", "linestyle": ("-", "--", ":")[number // 10 % 3]}
                (lines[number],) = axes.plot(at, median, marker=".", markersize=4, **style)
                axes.fill_between(at, least, most, color=style["color"], alpha=0.2, linewidth=0)
    column[-1].set_xlabel("transitions")
    labels = _labels(groups)
    if len(groups) == 1:
        column[0].set_title(labels[0], parse_math=False, wrap=True)
    else:
        tasks = {group.settings.task for group in groups}
        column[0].set_title(tasks.pop() if len(tasks) == 1 else "", parse_math=False)
        legend = column[0].legend(lines.values(), [labels[n] for n in lines], fontsize="small")
        for text in legend.get_texts():
            text.set_parse_math(False)
    image, form = io.BytesIO(), out.suffix[1:].lower()
    figure.savefig(image, format=form, dpi=120, metadata={"Creator": _CREATOR})
    write_whole(out, image.getvalue())


def summary(curves: list[Curve]) -> tuple[Any, Any, Any, Any]:
    """Returns transitions, and the median, least and greatest of the curves that reach each."""
    each = [np.transpose(curve) for curve in curves]
    at = max((x for x, _ in each), key=lambda x: x[-1])
    step = at[-1] / len(at)  # runs of one length end within this, each with its last episode
    rows = [np.where(at < x[-1] + step, np.interp(at, x, y), np.nan) for x, y in each]
    return at, np.nanmedian(rows, 0), np.nanmin(rows, 0), np.nanmax(rows, 0)


def _labels(groups: list[Group]) -> list[str]:
    """Names each group by its agent and cell, and by what tells it from the groups like it."""
    labels, one_task = [], len({group.settings.task for group in groups}) == 1 < len(groups)
    for settings, paths in groups:
        label = settings.title.removesuffix(f", on {settings.task}" * one_task)
        own = _keys(settings)
        alike = [_keys(other) for other, _ in groups if other.title == settings.title]
        keys = dict.fromkeys(k for each in alike for k in own | each if each.get(k) != own.get(k))
        if len(keys) > _MOST_KEYS_IN_A_LABEL:
            label += f", as {paths[0]}"
        else:
            label += "".join(
                f", {key.rpartition('.')[2]}={own.get(key, 'default')}" for key in keys
            )
        labels.append(label + f" (median and range of {len(paths)} runs)" * (len(paths) > 1))
    return labels


def _keys(settings: Settings) -> dict[str, Any]:
    return dict(_flattened(settings.cfg, ""))


def _flattened(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if (key := f"{prefix}{name}") not in _IDLE_KEYS:
            yield from _flattened(value, f"{key}.") if isinstance(value, dict) else [(key, value)]
