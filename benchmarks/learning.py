"""What `fastrnn train` learns with its own settings: `python -m benchmarks.learning`.

Each run is the command with a task, an agent, a cell, a budget and a seed. Results go to
learning.json as they come, and a second call takes only the runs that are missing there. The
locomotion tasks and Reacher need `pip install "gymnasium[mujoco]"`.
"""

import argparse
import contextlib
import functools
import hashlib
import io
import itertools
import json
import re
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import yaml
from matplotlib.figure import Figure
from skrl.agents.torch import ppo

from benchmarks import machine, tables
from fastrnn import _cli
from fastrnn._cli import episodes, folder, recipe
from fastrnn._cli.settings import SECTION
from fastrnn._files import write_whole
from fastrnn.skrl._runner.agents import AGENTS

LSTM, NO_CELL, STOCK = "lstm", "none", "stock skrl"
ARMS = (LSTM, "mingru", "lru", NO_CELL, STOCK)  # each but the last is a --cell


class Row(NamedTuple):
    task: str
    recipe: str  # the one that the command takes for the task
    transitions: int
    tuned: bool  # whether the task had a part in choosing the recipe
    sees_reward: bool = True

    @property
    def agent(self) -> str:
        return self.recipe.partition("-")[0]

    @property
    def title(self) -> str:
        return self.task + ", reward unseen" * (not self.sees_reward) + "\\*" * self.tuned


def _partly_observed(*names: str) -> dict[str, str]:
    return {name[:-4] + " " + name[-4]: f"benchmarks.tasks:{name}" for name in names}


ENVS = {
    "built-in pendulum": None,
    **_partly_observed("PendulumP-v1", "PendulumV-v1", "CartPoleP-v1", "AcrobotP-v1"),
    **_partly_observed("HalfCheetahP-v5", "HopperP-v5", "Walker2dP-v5", "ReacherP-v5"),
    **{
        name: f"popgym:popgym-{name}Easy-v0"
        for name in ("MultiarmedBandit", "CountRecall", "MineSweeper", "RepeatPrevious")
    },
    **{
        f"RepeatPrevious {level}": f"popgym:popgym-RepeatPrevious{level}-v0"
        for level in ("Medium", "Hard")
    },
    "coloured patch": "benchmarks.patch:Patch-v0",
}
ROWS = {
    "pendulum-v-sac": Row("Pendulum V", "sac", 30_000, True),
    "pendulum-v-td3": Row("Pendulum V", "td3", 30_000, True),
    "pendulum-p-sac": Row("Pendulum P", "sac", 30_000, False),
    "pendulum-p-td3": Row("Pendulum P", "td3", 30_000, True),
    "pendulum-p-ddpg": Row("Pendulum P", "ddpg", 30_000, False),
    "pendulum-p-ppo": Row("Pendulum P", "ppo-one-action", 100_000, True),
    "pendulum-ppo": Row("built-in pendulum", "ppo-one-action", 262_144, True),  # `make demo`
    "cartpole-ppo": Row("CartPole P", "ppo-control", 100_000, True),
    "acrobot-ppo": Row("Acrobot P", "ppo-control", 100_000, True),
    "cheetah-sac": Row("HalfCheetah P", "sac-control", 100_000, True),
    "cheetah-ppo": Row("HalfCheetah P", "ppo-control", 500_000, True),
    "cheetah-unseen-ppo": Row("HalfCheetah P", "ppo-control", 500_000, True, sees_reward=False),
    "hopper-ppo": Row("Hopper P", "ppo-control", 1_000_000, True),
    "walker-ppo": Row("Walker2d P", "ppo-control", 500_000, False),
    "reacher-ppo": Row("Reacher P", "ppo-control", 200_000, False),
    "bandit-ppo": Row("MultiarmedBandit", "ppo", 500_000, True),
    "count-ppo": Row("CountRecall", "ppo", 2_000_000, True),
    "mines-ppo": Row("MineSweeper", "ppo", 500_000, False),
    "repeat-ppo": Row("RepeatPrevious", "ppo", 1_000_000, True),
    "repeat-medium-ppo": Row("RepeatPrevious Medium", "ppo", 5_000_000, True),
    "repeat-hard-ppo": Row("RepeatPrevious Hard", "ppo", 15_000_000, True),
    "patch-ppo": Row("coloured patch", "ppo", 60_000, True),
}


def settings_digest(name: str, arm: str) -> str:
    """Hashes the settings that the command takes, so that no result outlives them."""
    row = ROWS[name]
    path = _cli.RECIPES / f"{row.recipe}.yaml"
    settings = [yaml.safe_load(path.read_text()), row.transitions, *recipe.changes_for(arm, path)]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def learn(name: str, arm: str, seed: int) -> dict[str, Any]:
    row = ROWS[name]
    flags = f"--agent {row.agent} --transitions {row.transitions} --seed {seed}".split()
    flags += ["--env", ENVS[row.task]] * bool(ENVS[row.task]) + ["--cell", arm] * (arm != STOCK)
    flags += ["--device", "cpu"] + ["--set", f"{SECTION}.previous_reward=no"] * (
        not row.sees_reward
    )
    run = {"row": name, "arm": arm, "seed": seed, "settings": settings_digest(name, arm)}
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()) as printed:
        start = time.process_time()
        with _stock_agent() if arm == STOCK else contextlib.nullcontext():
            if status := _cli.main(["train", *flags, "--out", out]):
                sys.exit(status)  # it was interrupted
        if arm == STOCK:
            _cli.main(["eval", out, "--device", "cpu"])
        seconds = round(time.process_time() - start)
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
    digest = functools.cache(settings_digest)
    return [r for r in runs if r["row"] in ROWS and r["settings"] == digest(r["row"], r["arm"])]


def table(runs: list[dict[str, Any]], names: list[str]) -> str:
    """Formats a line for each task and cell: its scores, those with no memory, and its time."""
    lines = []
    for name, arm in itertools.product(names, ARMS):
        row = ROWS[name]
        own, control = (
            sorted(
                (r for r in runs if (r["row"], r["arm"]) == (name, each)), key=itemgetter("seed")
            )
            for each in (arm, NO_CELL)
        )
        if own and arm != NO_CELL:
            digits = 2 if all(abs(run["return"]) <= 1 for run in own) else 0
            scores = (_scores([run["return"] for run in each], digits) for each in (own, control))
            seconds = statistics.median(run["seconds"] for run in own)
            training = f"{row.agent.upper()}, {arm}, {row.transitions:,}"
            lines.append([row.title, training, *scores, f"{seconds:.0f}"])
    header = ["task", "agent, cell, transitions", "score", "no memory", "seconds"]
    return tables.markdown(header, lines, text_columns=2)


def _scores(scores: list[float], digits: int) -> str:
    each = ", ".join(f"{score:.{digits}f}" for score in scores)
    if len(scores) < 3:
        return each or "-"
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
        axes.set_title(f"{ROWS[name].title}, {ROWS[name].agent.upper()}".replace("\\*", ""))
        axes.set_xlabel("thousand transitions")
        axes.grid(alpha=0.3)
    figure.supylabel("mean return while exploring")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=len(lines))
    figure.savefig(path, dpi=80)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="+", choices=ROWS, default=list(ROWS))
    add("--arms", nargs="+", choices=ARMS, default=[LSTM, NO_CELL])
    add("--seeds", nargs="+", type=int, default=[40, 41, 42])
    add("--out", type=Path, default=Path("runs", "learning"), help="processes may share one")
    options = parser.parse_args(arguments)
    path, described = options.out / "learning.json", machine.describe("cpu", sys.path)

    jobs = [(name, arm, s) for s in options.seeds for name in options.tasks for arm in options.arms]
    for job in jobs:
        done = {(run["row"], run["arm"], run["seed"]) for run in current_runs(path)}
        if job not in done and (job[1] != STOCK or ROWS[job[0]].agent == "ppo"):
            run = learn(*job) | {"commit": described["commit"]}
            print(*job, run["return"], f"{run['seconds']} s", flush=True)
            results = {"machine": described, "runs": [*current_runs(path), run]}
            write_whole(path, f"{json.dumps(results)}\n".encode())
    if runs := current_runs(path):
        plot(runs, options.out / "learning.png")
    print(f"\n{table(runs, options.tasks)}\n\nresults in {options.out}")


if __name__ == "__main__":
    main()
