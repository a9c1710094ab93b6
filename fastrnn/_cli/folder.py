"""A run's folder: which files it holds, and who may write them."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import torch

from fastrnn._cli.settings import Settings

CONFIGURATION, EPISODES, CURVE = "config.yaml", "episodes.csv", "learning-curve.png"
LATEST, CHECKPOINTS = "agent.pt", "checkpoints"
BEST = f"{CHECKPOINTS}/best_agent.pt"


class Progress:
    """How far a run has come. It is saved in each checkpoint, so it agrees with the weights."""

    def __init__(self, agent: Any) -> None:
        self.transitions, self.best_return = 0, -float("inf")
        agent.checkpoint_modules["run"] = self

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored)


def numbered(name: str) -> Path:
    """Makes a new folder in runs/, which no other process has been given."""
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (path := Path("runs", f"{name}-{number}")).mkdir(parents=True)
            break
    return path


def check_unused(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise ValueError(f"expected a folder for --out, found the file {path}: give another")
    for name in (LATEST, CONFIGURATION, EPISODES, CURVE, CHECKPOINTS):
        if (path / name).exists():
            is_a_run = (path / LATEST).exists() and (path / CONFIGURATION).exists()
            advice = ", or --resume in its place to go on with that run" if is_a_run else ""
            raise ValueError(f"{path / name} exists: give another --out{advice}")


def settings(path: Path) -> Settings:
    for name in (CONFIGURATION, LATEST):
        if not (path / name).is_file():
            raise ValueError(
                f"expected a run's folder, found no {path / name}: give the folder that "
                "`fastrnn train` saved to"
            )
    return Settings(path / CONFIGURATION)


def load(path: Path, settings: Settings, device: torch.device) -> tuple[Any, Progress]:
    """The run's latest agent, for playing."""
    with contextlib.closing(settings.environments(1, device, seed=0)) as env:
        agent = settings.agent_for(env)
    progress = Progress(agent)
    agent.load(path / LATEST)
    return agent, progress


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other runs out of the folder until the block ends, or the process does."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(path / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(
            f"another run is training in {path}: wait for it to end, or give another --out"
        ) from None
    with held:
        yield
