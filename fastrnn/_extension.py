"""Detects an extension that was built from other sources than a checkout's, and so could crash.

setup.py compiles the digest of `csrc` into the binary. It runs this file without torch to do so.
An installed package has no `csrc`, so its binary is never stale.
"""

import functools
import hashlib
import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_CSRC = _PACKAGE.parent / "csrc"


def source_digest() -> str:
    """Hashes the sources of the binary. The CUDA kernels are not among them."""
    digest = hashlib.sha256()
    for path in sorted(_CSRC.rglob("[!.]*")):
        if path.suffix in (".h", ".cpp") and path.parent.name != "kernels":
            digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def why_stale() -> str | None:
    """Says why the binary must not be loaded, or returns None. It only reads the file."""
    binary = _PACKAGE / ("_native.pyd" if sys.platform == "win32" else "_native.abi3.so")
    in_a_checkout = (_CSRC / "cells.h").exists()
    if in_a_checkout and binary.exists() and source_digest().encode() not in binary.read_bytes():
        return (
            f"{binary} was built from other sources than those in csrc, so it is not used: "
            f"rebuild it with `pip install --no-deps -e {_PACKAGE.parent}`"
        )
    return None
