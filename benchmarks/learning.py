"""What `fastrnn train` learns with its own settings: `python -m benchmarks.learning`.

Each run is the command with a task, an agent, a budget and a seed. Results go to learning.json as
they come, and a second call takes only the runs that are missing there.
"""

import argparse
import contextlib
import hashlib
import io
import json
import re
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import yaml
from matplotlib.figure import Figure
from skrl.agents.torch import ppo

from benchmarks import machine, tables
from fastrnn import _cli
from fastrnn._cli import episodes, folder
from fastrnn._files import write_whole
from fastrnn.skrl._runner.agents import AGENTS

OURS, NO_CELL, STOCK = ARMS = ("fastrnn", "no memory", "stock skrl")


class Row(NamedTuple):
    task: str
    agent: str
    transitions: int
    target: float | None  # None asks only for more than without memory


ENVS = {
    "Pendulum P": "benchmarks.tasks:PendulumP-v1",
    "Pendulum V": "benchmarks.tasks:PendulumV-v1",
    "CartPole P": "benchmarks.tasks:CartPoleP-v1",
    "built-in pendulum": None,
    **{
        name: f"popgym:popgym-{name}Easy-v0"
        for name in ("MultiarmedBandit", "CountRecall", "MineSweeper", "RepeatPrevious")
    },
}
ROWS = {
    "pendulum-v-sac": Row("Pendulum V", "sac", 30_000, -200),
    "pendulum-v-td3": Row("Pendulum V", "td3", 30_000, -200),
    "pendulum-p-sac": Row("Pendulum P", "sac", 30_000, -200),
    "pendulum-p-td3": Row("Pendulum P", "td3", 30_000, -200),
    "pendulum-p-ddpg": Row("Pendulum P", "ddpg", 30_000, -200),
    "pendulum-p-ppo": Row("Pendulum P", "ppo", 100_000, -200),
    "pendulum-ppo": Row("built-in pendulum", "ppo", 262_144, -220),  # `make demo`
    "bandit-ppo": Row("MultiarmedBandit", "ppo", 500_000, 0.5),
    "count-ppo": Row("CountRecall", "ppo", 2_000_000, 0),
    "mines-ppo": Row("MineSweeper", "ppo", 500_000, None),
    "cartpole-ppo": Row("CartPole P", "ppo", 100_000, 475),
    "repeat-ppo": Row("RepeatPrevious", "ppo", 1_000_000, 0.9),
}


def settings_digest(name: str) -> str:
    """Of the recipe that the command takes, so that no result outlives its settings."""
    row = ROWS[name]
    recipe = _cli.RECIPES / f"{row.agent}.yaml"
    text = json.dumps([yaml.safe_load(recipe.read_text()), row.transitions], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def learn(name: str, arm: str, seed: int) -> dict[str, Any]:
    task, agent, transitions, _ = ROWS[name]
    flags = f"--agent {agent} --transitions {transitions} --seed {seed} --device cpu".split()
    flags += ["--env", ENVS[task]] * bool(ENVS[task]) + ["--cell", "none"] * (arm == NO_CELL)
    run = {"row": name, "arm": arm, "seed": seed, "settings": settings_digest(name)}
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()) as printed:
        start = time.perf_counter()
        with _stock_agent() if arm == STOCK else contextlib.nullcontext():
            if status := _cli.main(["train", *flags, "--out", out]):
                sys.exit(status)  # it was interrupted
        if arm == STOCK:
            _cli.main(["eval", out, "--device", "cpu"])
        seconds = round(time.perf_counter() - start)
        curve = [
            (at, round(value, 3)) for at, value in episodes.curve(Path(out, folder.EPISODES), 20)
        ]
    score = float(re.findall(r"mean: (\S+),", printed.getvalue())[-1])
    return run | {"return": score, "seconds": seconds, "curve": curve}


@contextlib.contextmanager
def _stock_agent() -> Iterator[None]:
    """skrl's PPO_RNN trains the same models. Outside a trainer it would play with no memory."""
    with (
        mock.patch.dict(AGENTS, PPO=AGENTS["PPO"]._replace(implementation=ppo.PPO_RNN)),
        mock.patch("fastrnn.skrl._runner.runner.report_episode_ends"),
        mock.patch.object(ppo.PPO_RNN, "check_trainable", create=True),
        mock.patch("fastrnn._cli.train.report"),
        mock.patch("fastrnn._cli.settings.Settings.interval", return_value=0),  # no second init()
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "skrl's own")
        yield


def current_runs(path: Path) -> list[dict[str, Any]]:
    runs = json.loads(path.read_text())["runs"] if path.exists() else []
    digests = {name: settings_digest(name) for name in {run["row"] for run in runs} & set(ROWS)}
    return [run for run in runs if run["settings"] == digests.get(run["row"])]


def table(runs: list[dict[str, Any]], names: list[str], arms: tuple[str, ...] = ARMS[:2]) -> str:
    """The median, then each seed; and the median time of our runs."""
    lines = []
    for name in names:
        task, agent, transitions, target = ROWS[name]
        own = sorted((run for run in runs if run["row"] == name), key=lambda run: run["seed"])
        digits = 2 if "popgym" in str(ENVS[task]) else 0
        cells = [
            _scores([run["return"] for run in own if run["arm"] == arm], digits) for arm in arms
        ]
        times = [run["seconds"] for run in own if run["arm"] == OURS]
        seconds = f"{statistics.median(times):.0f} s" if times else "-"
        goal = f"above {NO_CELL}" if target is None else str(target)
        seeds = ", ".join(str(run["seed"]) for run in own if run["arm"] == OURS) or "-"
        lines.append([task, agent.upper(), f"{transitions:,}", goal, seeds, *cells, seconds])
    return tables.markdown(
        ["task", "agent", "transitions", "target", "seeds", *arms, "wall time"], lines
    )


def _scores(scores: list[float], digits: int) -> str:
    each = ", ".join(f"{score:.{digits}f}" for score in scores)
    if len(scores) < 3:
        return each or "not run"
    return f"**{statistics.median(scores):.{digits}f}** ({each})"


def plot(runs: list[dict[str, Any]], path: Path) -> None:
    names = [name for name in ROWS if any(run["row"] == name for run in runs)]
    rows = -(-len(names) // 4)
    figure = Figure(figsize=(13, 2.7 * rows + 0.4), layout="constrained")
    panels = {name: figure.add_subplot(rows, 4, i + 1) for i, name in enumerate(names)}
    lines = {}
    for run in runs:
        at, value = np.array(run["curve"]).reshape(-1, 2).T
        colour = f"C{ARMS.index(run['arm'])}"
        (lines[run["arm"]],) = panels[run["row"]].plot(at / 1000, value, color=colour, linewidth=1)
    for name, axes in panels.items():
        axes.set_title(f"{ROWS[name].task}, {ROWS[name].agent.upper()}")
        axes.set_xlabel("thousand transitions")
        axes.grid(alpha=0.3)
    figure.supylabel("mean return while exploring")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=len(lines))
    figure.savefig(path, dpi=80)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="+", choices=ROWS, default=list(ROWS))
    add("--arms", nargs="+", choices=ARMS, default=ARMS[:2])
    add("--seeds", nargs="+", type=int, default=[40, 41, 42])
    add("--out", type=Path, default=Path("runs", "learning"), help="processes may share one")
    options = parser.parse_args(arguments)
    path, described = options.out / "learning.json", machine.describe("cpu", sys.path)

    jobs = [(name, arm, s) for s in options.seeds for name in options.tasks for arm in options.arms]
    for job in jobs:
        done = {(run["row"], run["arm"], run["seed"]) for run in current_runs(path)}
        if job not in done and (job[1] != STOCK or ROWS[job[0]].agent == "ppo"):
            run = learn(*job)
            print(*job, run["return"], f"{run['seconds']} s", flush=True)
            results = {"machine": described, "runs": [*current_runs(path), run]}
            write_whole(path, f"{json.dumps(results)}\n".encode())
    if runs := current_runs(path):
        plot(runs, options.out / "learning.png")
    print(f"\n{table(runs, options.tasks, tuple(options.arms))}\n\nresults in {options.out}")


if __name__ == "__main__":
    main()
