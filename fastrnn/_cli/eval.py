"""`fastrnn eval`: measures the mean return of a run's latest agent."""

from pathlib import Path
from typing import Any

import torch

from fastrnn._cli import EPISODES, folder, refusing, tasks
from fastrnn._cli.settings import Settings


def run(path: Path, episodes: int, device: torch.device | None) -> int:
    with refusing():
        settings = folder.settings(path)
        agent, _ = folder.load(path, settings, device or tasks.default_device())
    report(settings, agent, episodes)
    return 0


def report(settings: Settings, agent: Any, episodes: int) -> None:
    """Prints the mean return of episodes that the run has not trained on, the same each time."""
    env = settings.environments(min(episodes, EPISODES), agent.device, settings.cfg["seed"] + 1)
    returns = tasks.evaluate(agent, env, episodes)
    env.close()
    mean, deviation = returns.mean().item(), returns.std(correction=0).item()
    print(f"episodes: {episodes}, mean: {mean:.5g}, standard deviation: {deviation:.3g}")
    print(f"return: {mean:.1f}")
