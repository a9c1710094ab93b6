"""Caches compiled kernels on disk. A fault in the cache costs a compilation, and no more."""

import contextlib
import hashlib
from collections.abc import Callable

from fastrnn import _files

_DIGEST_BYTES = hashlib.sha256().digest_size


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """Returns the bytes cached for a key, or makes them. A file is a digest, then the bytes."""
    name = f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    with contextlib.suppress(OSError, RuntimeError):  # the latter where there is no home
        stored = (_files.cache_folder() / name).read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(key, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    made = make()
    with contextlib.suppress(OSError, RuntimeError):
        _files.write_whole(_files.cache_folder() / name, _digest(key, made) + made)
    return made


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()
