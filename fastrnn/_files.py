"""Finds fastrnn's cache folder, and writes files atomically."""

import os
import tempfile
from pathlib import Path


def cache_folder() -> Path:
    """Returns the cache folder, or raises RuntimeError where the user has no home."""
    if chosen := os.environ.get("FASTRNN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastrnn")


def write_whole(path: Path, contents: bytes) -> None:
    """Writes a file so that another process sees all of it or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(contents)
        publish(draft, path)


def publish(draft: Path, target: Path) -> None:
    with draft.open("rb+") as file:
        os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
    draft.replace(target)
