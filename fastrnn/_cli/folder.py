"""A run's folder: which files it holds, and who may write them."""

import contextlib
import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

import filelock

CONFIGURATION, EPISODES, CURVE = "config.yaml", "episodes.csv", "learning-curve.png"
LATEST, CHECKPOINTS = "agent.pt", "checkpoints"
BEST = f"{CHECKPOINTS}/best_agent.pt"
COLUMNS = ("transitions", "return", "length")  # of an episode; the first says when it ended


def numbered(name: str) -> Path:
    """A new folder in runs/, which no other process has been given."""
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


def check_holds_a_run(path: Path) -> None:
    for name in (CONFIGURATION, LATEST):
        if not (path / name).is_file():
            raise ValueError(
                f"expected a run's folder, found no {path / name}: give the folder that "
                "`fastrnn train` saved to"
            )


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Until the block ends, or the process does."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(path / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(
            f"another run is training in {path}: wait for it to end, or give another --out"
        ) from None
    with held:
        yield


def curve(path: Path, points: int = 50) -> list[tuple[int, float]]:
    """The mean return of the episodes that ended in each stretch of transitions."""
    episodes = []
    with (path / EPISODES).open(newline="") as file:
        for row in csv.reader(file):
            with contextlib.suppress(ValueError, IndexError):  # the header, or a line cut short
                episodes.append((int(row[0]), float(row[1])))
    episodes.sort()
    stretches = itertools.groupby(episodes, lambda e: (e[0] - 1) * points // episodes[-1][0])
    groups = [list(group) for _, group in stretches]
    return [(group[-1][0], sum(total for _, total in group) / len(group)) for group in groups]
