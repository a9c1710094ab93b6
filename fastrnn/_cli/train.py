"""`fastrnn train`: trains, saves, and evaluates an agent."""

import dataclasses
import itertools
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure

from fastrnn._cli import recipe, tasks

_CHECKPOINT, _CURVE = "agent.pt", "learning-curve.png"


def run(
    agent: str,
    cell: str,
    env: str | None,
    seed: int,
    timesteps: int | None,
    device: torch.device | None,
    out: Path | None,
) -> int:
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    chosen = (recipe.FOR_OTHER_TASKS if env else recipe.FOR_THE_PENDULUM)[agent]
    chosen = dataclasses.replace(chosen, cell=cell, timesteps=timesteps or chosen.timesteps)
    torch.manual_seed(seed)
    # The networks are small, and this way a seed repeats whatever the number of cores.
    torch.set_num_threads(1)
    try:
        episodes = tasks.Episodes(tasks.make(env, chosen.environments, device, seed))
        learner = recipe.build(chosen, episodes)
    except ValueError as error:
        raise SystemExit(f"fastrnn: {error}") from error
    folder = _make_folder(out, f"{agent}-{cell}-seed{seed}")
    task = env or "a pendulum that hides its velocity"
    title = f"{agent.upper()} with {cell.upper()} layers, on {task}"
    print(title)
    print(f"device: {device}, backend: {learner.policy.backend()}")

    start, status = time.perf_counter(), 0
    try:
        tasks.train(learner, episodes, chosen.timesteps)
        seconds = time.perf_counter() - start
        print(
            f"trained on {chosen.timesteps * chosen.environments:,} transitions in {seconds:.0f} s"
        )
    except KeyboardInterrupt:
        print("\ninterrupted: keeping what has been learnt so far")
        status = 130

    learner.save(folder / _CHECKPOINT)
    _plot(episodes.curve(), title, folder / _CURVE)
    print(f"saved {folder / _CHECKPOINT} and {folder / _CURVE}")
    score = tasks.evaluate(learner, tasks.make(env, tasks.EVALUATION_EPISODES, device, seed + 1))
    print(f"return: {score:.1f}")
    return status


def _make_folder(out: Path | None, name: str) -> Path:
    """Before training, so that a bad path costs nothing. It never overwrites an earlier run."""
    if out is None:
        names = (Path("runs", f"{name}-{number}") for number in itertools.count(1))
        out = next(path for path in names if not path.exists())
    if (out / _CHECKPOINT).exists():
        raise FileExistsError(f"{out / _CHECKPOINT} exists: move it, or give another --out")
    out.mkdir(parents=True, exist_ok=True)
    (out / _CURVE).touch()
    return out


def _plot(curve: list[tuple[int, float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([x for x, _ in curve], [y for _, y in curve], marker=".")
    axes.set(title=title, xlabel="transitions", ylabel="mean return while exploring")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)
