"""Saves a run, and brings its folder back to the last save.

`agent.pt` says how far a run has come. A save first puts the logs on the disk, then replaces
`agent.pt`, and then writes the files that depend on it. So after a kill at any moment, the logs can
only be ahead of `agent.pt`, and its copies can only be missing. `rewind` mends both.
"""

import contextlib
import dataclasses
import io
import math
import re
import shutil
import statistics
from pathlib import Path
from typing import Any

import torch

from fastrnn import _files
from fastrnn._cli import folder, tables
from fastrnn._cli.episodes import EpisodeLog
from fastrnn._cli.settings import HEADER
from fastrnn._rl import sigterm
from fastrnn.skrl._agents.common import checkpoint_files
from fastrnn.skrl._agents.off_policy import memory_file
from fastrnn.skrl._agents.off_policy.agent import OffPolicyAgent

ENTRY = "run"  # of a checkpoint: its `Progress`


@dataclasses.dataclass
class Progress:
    """How far a run has come. It is saved in each checkpoint, so it agrees with the weights."""

    transitions: int = 0
    best_return: float = -math.inf

    @classmethod
    def of(cls, file: Path) -> "Progress":
        stored = checkpoint_files.read(file, torch.device("cpu"))
        (progress := cls()).load_state_dict(
            stored.get(ENTRY, {}) if isinstance(stored, dict) else {}
        )
        return progress

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored)


class Checkpoints:
    """Saves an agent, and keeps a copy of the best.

    The best has the highest mean return in an evaluation. Until a run's first evaluation, it has
    the highest mean training return since the checkpoint before it.
    """

    def __init__(self, path: Path, agent: Any, progress: Progress, episodes: EpisodeLog) -> None:
        self._path, self._agent, self._progress, self._episodes = path, agent, progress, episodes
        self._saved_at = progress.transitions
        self._by_evaluation = bool(tables.returns(path / folder.EVALUATIONS))

    @sigterm.postponed()
    def save(self) -> None:
        """Saves the agent, unless it has not stepped since the last save."""
        if self._progress.transitions > self._saved_at:
            self._episodes.write()
            returns = self._episodes.unsaved
            mean = statistics.fmean(returns) if returns and not self._by_evaluation else -math.inf
            self._write(mean if mean > self._progress.best_return else None)

    def save_if_best(self, evaluated: float) -> None:
        if evaluated > self._progress.best_return or not self._by_evaluation:
            self._by_evaluation = True
            self._write(evaluated)

    @sigterm.postponed()
    def _write(self, new_best: float | None) -> None:
        agent, progress = self._agent, self._progress
        self._episodes.sync()
        names = [folder.LATEST, _numbered_name(progress.transitions)]
        if new_best is not None:
            progress.best_return = new_best
            names.append(folder.BEST)
        agent.save(contents := io.BytesIO())
        self._saved_at = progress.transitions  # if the disk is full, a second try would fail too
        self._episodes.unsaved.clear()
        for name in names:
            _files.write_whole(self._path / name, contents.getvalue())
        if isinstance(agent, OffPolicyAgent):
            timestep = progress.transitions // agent.memory.num_envs
            memory_file.save(agent, self._path / folder.REPLAY, timestep)


def latest_progress(path: Path) -> Progress:
    """Reads the progress in a run's `agent.pt`. A run that has never saved is at its start."""
    if (path / folder.LATEST).exists():
        return Progress.of(path / folder.LATEST)
    if files := _numbered(path):
        raise ValueError(
            f"found no {path / folder.LATEST}: copy a checkpoint there, such as {files[max(files)]}"
        )
    if HEADER not in (own := path / folder.CONFIGURATION).read_bytes():
        raise ValueError(f"expected a run's folder, found no {folder.LATEST}: give --config {own}")
    return Progress()


def later_than(path: Path, progress: Progress) -> list[Path]:
    """Returns the checkpoints that a run has left behind by going back to `progress`."""
    later = [file for at, file in _numbered(path).items() if at > progress.transitions]
    best = _progress_if_whole(path / folder.BEST)
    return later + [path / folder.BEST] * bool(best and best.transitions > progress.transitions)


def rewind(path: Path, progress: Progress) -> None:
    """Makes a run's other files agree with its `agent.pt`, which has that progress.

    Later checkpoints move to a folder of their own, with copies of the logs and the replay memory.
    """
    for place in (path, path / folder.CHECKPOINTS):
        _files.remove_drafts(place)
    logs = [path / folder.EPISODES, path / folder.EVALUATIONS]
    if later := later_than(path, progress):
        copied = [*filter(Path.exists, [*logs, path / folder.REPLAY])]
        aside = checkpoint_files.folder_beside(path / folder.CHECKPOINTS, [*later, *copied])
        for file in copied:
            shutil.copy(file, aside)
        for file in later:
            file.rename(aside / file.name)
        print(f"moved the checkpoints after {progress.transitions:,} transitions to {aside}")
    for log in filter(Path.exists, logs):
        tables.cut_after(log, progress.transitions)
    if progress.transitions:
        _restore_copies(path, progress)


def _restore_copies(path: Path, progress: Progress) -> None:
    if not (own := path / _numbered_name(progress.transitions)).exists():
        _files.write_whole(own, (path / folder.LATEST).read_bytes())

    def has_the_best_return(file: Path) -> bool:
        found = _progress_if_whole(file)
        return found is not None and found.best_return == progress.best_return

    if progress.best_return == -math.inf or has_the_best_return(path / folder.BEST):
        return
    # Each checkpoint notes the best return so far, so the first with that return earned it.
    if best := next(filter(has_the_best_return, _numbered(path).values()), None):
        _files.write_whole(path / folder.BEST, best.read_bytes())


def _progress_if_whole(file: Path) -> Progress | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return Progress.of(file)
    return None


def _numbered_name(transitions: int) -> str:
    return f"{folder.CHECKPOINTS}/agent_{transitions}.pt"


def _numbered(path: Path) -> dict[int, Path]:
    """Returns a run's numbered checkpoints by their transitions, from the earliest."""
    files = (path / folder.CHECKPOINTS).glob("agent_*.pt")
    found = ((re.fullmatch(r"agent_(\d+)", file.stem), file) for file in files)
    return dict(sorted((int(match[1]), file) for match, file in found if match))
