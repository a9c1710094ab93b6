"""`fastrnn eval`: measures the mean return of a run's agent."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from fastrnn._cli import folder, refusing, tasks
from fastrnn._cli.evaluation import Evaluation
from fastrnn._cli.settings import Settings
from fastrnn._cli.video import record


def run(
    path: Path,
    checkpoint: str,
    episodes: int,
    seed: int | None,
    video: Path | None,
    device: torch.device | None,
) -> int:
    with refusing():
        settings = folder.settings(path)
        agent = folder.load(path, settings, device or tasks.default_device(), checkpoint)
        if video:
            record(settings, agent, seed, video)
    report(settings, agent, episodes, seed)
    return 0


def report(settings: Settings, agent: Any, episodes: int, seed: int | None = None) -> float:
    """Prints and returns the mean return of episodes that the run has not trained on."""
    with contextlib.closing(Evaluation(settings, episodes, seed)) as evaluation:
        returns = evaluation.returns(agent)
    if evaluation.cut_at:
        print(f"the task has no time limit, so episodes were cut at {evaluation.cut_at:,} steps")
    mean, deviation = returns.mean().item(), returns.std(correction=0).item()
    print(f"episodes: {episodes}, mean: {mean:.5g}, standard deviation: {deviation:.3g}")
    print(f"return: {mean:.1f}")
    return mean
