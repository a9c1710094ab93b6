"""`fastrnn eval`: measures the mean return of a run's latest agent."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from fastrnn._cli import EPISODES, folder, refusing, tasks
from fastrnn._cli.settings import Settings
from fastrnn.skrl import evaluate

_LONGEST_EPISODE = 10_000  # steps, for a task whose episodes never end


def run(path: Path, episodes: int, device: torch.device | None) -> int:
    with refusing():
        settings = folder.settings(path)
        agent, _ = folder.load(path, settings, device or tasks.default_device())
    report(settings, agent, episodes)
    return 0


def report(settings: Settings, agent: Any, episodes: int) -> None:
    """Prints the mean return of episodes that the run has not trained on, the same each time."""
    returns, cut = _play(settings, agent, episodes, longest := _LONGEST_EPISODE)
    if cut:  # a task may count its own steps, with no TimeLimit to show for it
        own = tasks.random_episode_length(settings.own["env"], 10 * longest)
        if own and own > longest:
            returns, cut = _play(settings, agent, episodes, longest := 2 * own)
    if cut:
        print(f"the task has no time limit, so episodes were cut at {longest:,} steps")
    mean, deviation = returns.mean().item(), returns.std(correction=0).item()
    print(f"episodes: {episodes}, mean: {mean:.5g}, standard deviation: {deviation:.3g}")
    print(f"return: {mean:.1f}")


def _play(settings: Settings, agent: Any, episodes: int, longest: int) -> tuple[torch.Tensor, bool]:
    """The episodes' returns, and whether any was cut at `longest` steps."""
    count, seed = min(episodes, EPISODES), settings.cfg["seed"] + 1
    with contextlib.closing(settings.environments(count, agent.device, seed, longest)) as env:
        return evaluate(agent, env, episodes), tasks.has_cut(env)
