"""Names the files in a run's folder, and keeps two runs from writing to one folder."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import torch

from fastrnn._cli.settings import Settings

CONFIGURATION, CURVE = "config.yaml", "learning-curve.png"
EPISODES, EVALUATIONS = "episodes.csv", "evaluations.csv"
LATEST, CHECKPOINTS, REPLAY = "agent.pt", "checkpoints", "replay.npz"
BEST = f"{CHECKPOINTS}/best_agent.pt"
SEED_PREFIX = "seed-"  # of each run's folder, where `train` has several seeds


def numbered(name: str) -> Path:
    """Makes a new folder in runs/, which no other process has been given."""
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (path := Path("runs", f"{name}-{number}")).mkdir(parents=True)
            break
    return path


def check_unused(path: Path, configuration: bytes | None, root: Path) -> None:
    """Raises ValueError if a new run would overwrite a file in the folder.

    A run with this very `configuration` that died before its first checkpoint may begin again.
    """
    if path.exists() and not path.is_dir():
        raise ValueError(f"expected a folder for --out, found the file {path}: give another")
    own = path / CONFIGURATION
    again = own.is_file() and own.read_bytes() == configuration
    names = [LATEST, CHECKPOINTS, REPLAY, CURVE]
    for name in names if again else [*names, CONFIGURATION, EPISODES, EVALUATIONS]:
        if (path / name).exists():
            is_a_run = own.exists() and any((path / n).exists() for n in (LATEST, EPISODES))
            advice = f", or --resume {root} in its place to go on with that run" * is_a_run
            raise ValueError(f"{path / name} exists: give another --out{advice}")


def runs_in(path: Path, levels: int = 2) -> list[Path]:
    """Returns the folder if it is a run's, and otherwise the runs up to two levels below it."""
    if (path / CONFIGURATION).exists():
        return [path]
    inside = sorted(path.glob("*/") if levels else (), key=lambda run: (len(run.name), run.name))
    return [run for each in inside for run in runs_in(each, levels - 1)]


def seeds_in(path: Path) -> list[Path]:
    """Returns the runs that one `train` with several seeds has made there, or else the folder."""
    return [run for run in runs_in(path, 1) if run.name.startswith(SEED_PREFIX)] or [path]


def settings(path: Path) -> Settings:
    if not (path / CONFIGURATION).is_file():
        runs = runs_in(path)
        advice = f"one, such as {runs[0]}" if runs else "the folder that `fastrnn train` saved to"
        raise ValueError(f"expected a run's folder, found no {path / CONFIGURATION}: give {advice}")
    return Settings(path / CONFIGURATION)


def load(path: Path, settings: Settings, device: torch.device, checkpoint: str = "latest") -> Any:
    """Builds the run's agent for playing. `checkpoint` is "latest", "best" or a file."""
    file = _checkpoint_file(path, checkpoint)
    with contextlib.closing(settings.environments(1, device, 0, vectorization="sync")) as env:
        agent = settings.agent_for(env)
    agent.load(file)
    return agent


def _checkpoint_file(path: Path, name: str) -> Path:
    known = {"latest": [path / LATEST], "best": [path / BEST]}
    places = known.get(name, [Path(name), path / name, path / CHECKPOINTS / name])
    if file := next(filter(Path.is_file, places), None):
        return file
    advice = {
        "latest": "the run has saved nothing yet",
        "best": "the run has saved none after an episode's end, so give --checkpoint latest",
    }.get(name, f"give --checkpoint best, latest, or a file such as those in {path / CHECKPOINTS}")
    raise ValueError(f"expected a checkpoint, found no {places[0]}: {advice}")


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
