"""Finds fastrnn's cache folder, and writes files atomically."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_DRAFTS = ".fastrnn-draft-"  # begins the name of a folder of files that are still being written
_WAITS = (0.05, 0.2, 1, 4) if os.name == "nt" else ()  # seconds; see `publish`


def cache_folder() -> Path:
    """Returns the cache folder, or raises RuntimeError where the user has no home."""
    if chosen := os.environ.get("FASTRNN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastrnn")


def write_whole(path: Path, contents: bytes) -> None:
    """Writes a file so that another process sees all of it or none of it."""
    with drafting(path) as draft:
        draft.write_bytes(contents)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Gives a path to write to. If the block succeeds, that file replaces the one at `path`.

    A link at `path` is replaced, and the file that it points to stays as it is.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafts_in(path.parent) as folder:
        yield Path(folder, path.name)
        publish(Path(folder, path.name), path)


def drafts_in(parent: Path) -> contextlib.AbstractContextManager[str]:
    """Makes a temporary folder, which `remove_drafts` knows if a kill leaves it behind."""
    return tempfile.TemporaryDirectory(prefix=_DRAFTS, dir=parent)


def remove_drafts(parent: Path) -> None:
    for folder in parent.glob(f"{_DRAFTS}*"):
        shutil.rmtree(folder)


def publish(draft: Path, target: Path) -> None:
    """Renames a finished file. On Windows, it first waits a while for the target's readers."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
    for seconds in _WAITS:
        with contextlib.suppress(PermissionError):
            return os.replace(draft, target)
        time.sleep(seconds)
    os.replace(draft, target)
