"""Our agents beside skrl's and a policy with no memory: `python -m benchmarks.learning`.

All three arms of a task have the same settings, and the first two the same models. Writes
learning.json and learning.png, and prints a table.
"""

import argparse
import concurrent.futures
import dataclasses
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from skrl.agents.torch.ppo import PPO_RNN
from skrl.agents.torch.sac import SAC_RNN

from benchmarks import machine, tables
from fastrnn._cli import recipe, tasks

ARMS = ("fastrnn", "stock skrl", "no memory")
CPU = torch.device("cpu")


class Task(NamedTuple):
    env: str | None
    recipe: recipe.Recipe
    target: float


def cartpole_without_velocity() -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1")
    space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(env, lambda state: state[::2], space)


gymnasium.register("CartPoleWithoutVelocity-v1", cartpole_without_velocity)

TASKS = {
    "pendulum-ppo": Task(None, recipe.PPO, -220),
    "pendulum-sac": Task(None, recipe.SAC, -200),
    "cartpole-ppo": Task("CartPoleWithoutVelocity-v1", recipe.FOR_OTHER_TASKS["ppo"], 475),
    "popgym-ppo": Task(
        "popgym:popgym-RepeatPreviousEasy-v0",
        dataclasses.replace(recipe.PPO, environments=64, timesteps=15_616).but(
            rollouts=64, learning_epochs=3, mini_batches=4, discount_factor=0.98, gae_lambda=0.8
        ),
        0.9,
    ),
}


def learn(name: str, arm: str, seed: int) -> dict[str, Any]:
    warnings.filterwarnings("ignore", "skrl's own")
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    env, chosen, _ = TASKS[name]
    if arm == "no memory":
        chosen = dataclasses.replace(chosen, cell=None)
        if chosen.agent == "sac":  # its sequences are single steps: keep the transitions in a batch
            chosen = chosen.but(batch_size=16 * chosen.cfg["batch_size"])
    stock = {"ppo": PPO_RNN, "sac": SAC_RNN}[chosen.agent] if arm == "stock skrl" else None
    episodes = tasks.Episodes(tasks.make(env, chosen.environments, CPU, seed))
    agent, start = recipe.build(chosen, episodes, stock), time.perf_counter()
    tasks.train(agent, episodes, chosen.timesteps, quiet=True)
    seconds = time.perf_counter() - start

    # Every arm plays in our agent: skrl's own would play with no memory outside a trainer.
    player = recipe.build(chosen, episodes)
    player.init()
    for part, module in agent.checkpoint_modules.items():
        player.checkpoint_modules[part].load_state_dict(module.state_dict())
    score = tasks.evaluate(player, tasks.make(env, tasks.EVALUATION_EPISODES, CPU, seed + 1))
    curve = [(at, round(value, 3)) for at, value in episodes.curve(points=25)]
    found = {"return": round(score, 3), "seconds": round(seconds), "curve": curve}
    return {"task": name, "arm": arm, "seed": seed, **found}


def table(runs: list[dict[str, Any]]) -> str:
    """The median, then every seed."""
    lines = []
    for name in dict.fromkeys(run["task"] for run in runs):
        target = TASKS[name].target
        digits, cells = 2 if abs(target) <= 1 else 0, []
        for arm in ARMS:
            scores = [run["return"] for run in runs if (run["task"], run["arm"]) == (name, arm)]
            each = ", ".join(f"{score:.{digits}f}" for score in scores)
            cells.append(f"**{statistics.median(scores):.{digits}f}** ({each})" if scores else "-")
        lines.append([name, str(target), *cells])
    return tables.markdown(["task", "target", *ARMS], lines)


def plot(runs: list[dict[str, Any]], path: Path) -> None:
    names = list(dict.fromkeys(run["task"] for run in runs))
    figure = Figure(figsize=(3.4 * len(names), 3.2), layout="constrained")
    panels = dict(zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True))
    lines = {}
    for run in runs:
        at, value = np.array(run["curve"]).reshape(-1, 2).T
        colour = f"C{ARMS.index(run['arm'])}"
        (lines[run["arm"]],) = panels[run["task"]].plot(at / 1000, value, color=colour, linewidth=1)
    for name, axes in panels.items():
        axes.set(title=name, xlabel="thousand transitions")
        axes.grid(alpha=0.3)
    panels[names[0]].set_ylabel("mean return while exploring")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=len(lines))
    figure.savefig(path, dpi=100)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--arms", nargs="+", choices=ARMS, default=ARMS)
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--processes", type=int, default=os.cpu_count())
    add("--out", type=Path, default=Path("runs", time.strftime("learning-%Y%m%d-%H%M%S")))
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)

    runs: list[dict[str, Any]] = []
    results = {"machine": machine.describe("cpu", sys.path), "runs": runs}
    jobs = zip(*itertools.product(options.tasks, options.arms, options.seeds), strict=True)
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.processes, context) as pool:
        for run in pool.map(learn, *jobs):
            runs.append(run)
            print(*(run[key] for key in ("task", "arm", "seed", "return", "seconds")), flush=True)
            (options.out / "learning.json").write_text(json.dumps(results) + "\n")
    plot(runs, options.out / "learning.png")
    print(f"\n{table(runs)}\n\nresults in {options.out}")


if __name__ == "__main__":
    main()
