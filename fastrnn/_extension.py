"""Whether a checkout's `_native` was built from its `csrc`. One that was not can crash.

setup.py runs this file too, where there is no torch, and compiles the digest into the binary. An
installed package has no `csrc`, and a binary that was built with it.
"""

import functools
import hashlib
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_CSRC = _PACKAGE.parent / "csrc"


def source_digest() -> str:
    """Of all that goes into the binary. The CUDA kernels do not: they are compiled at first use."""
    digest = hashlib.sha256()
    for path in sorted(_CSRC.rglob("[!.]*")):
        if path.suffix in (".h", ".cpp") and path.parent.name != "kernels":
            digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def why_stale() -> str | None:
    """Reads the binary and does not load it."""
    binary = _PACKAGE / "_native.abi3.so"
    in_a_checkout = (_CSRC / "cells.h").exists()
    if in_a_checkout and binary.exists() and source_digest().encode() not in binary.read_bytes():
        return (
            f"{binary} was built from other sources than those in csrc, so it is not used: "
            f"rebuild it with `pip install --no-deps -e {_PACKAGE.parent}`"
        )
    return None
