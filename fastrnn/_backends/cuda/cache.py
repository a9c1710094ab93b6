"""Compiled kernels on disk. Whatever is wrong with the cache costs a compilation, and no more."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for this key before, or gives now. A file is a digest, then the bytes."""
    name = f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    with contextlib.suppress(OSError, RuntimeError):  # the latter where there is no home
        stored = (_folder() / name).read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(key, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    made = make()
    with contextlib.suppress(OSError, RuntimeError):
        _write_whole(_folder() / name, _digest(key, made) + made)
    return made


def _folder() -> Path:
    if chosen := os.environ.get("FASTRNN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastrnn")


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _write_whole(path: Path, contents: bytes) -> None:
    """Another process sees all of the file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(contents)
        draft.replace(path)
