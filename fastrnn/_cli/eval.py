"""`fastrnn eval`: the mean return of a run's latest agent."""

from pathlib import Path
from typing import Any

import torch

from fastrnn._cli import EPISODES, folder, refusing, tasks
from fastrnn._cli.monitor import Progress
from fastrnn._cli.settings import Settings


def run(path: Path, episodes: int, device: torch.device | None) -> int:
    with refusing():
        settings, agent, _ = load(path, device or tasks.default_device())
    report(settings, agent, episodes)
    return 0


def load(path: Path, device: torch.device) -> tuple[Settings, Any, Progress]:
    folder.check_holds_a_run(path)
    settings = Settings(path / folder.CONFIGURATION)
    env = settings.environments(1, device, seed=0)
    agent = settings.runner(env).agent
    progress = Progress(agent)
    agent.load(path / folder.LATEST)
    env.close()
    return settings, agent, progress


def report(settings: Settings, agent: Any, episodes: int) -> None:
    """On episodes that the run has not trained on, and the same ones each time."""
    env = settings.environments(min(episodes, EPISODES), agent.device, settings.cfg["seed"] + 1)
    returns = tasks.evaluate(agent, env, episodes)
    env.close()
    mean, deviation = returns.mean().item(), returns.std(correction=0).item()
    print(f"episodes: {episodes}, mean: {mean:.5g}, standard deviation: {deviation:.3g}")
    print(f"return: {mean:.1f}")
