"""Chooses the kernels for a problem, and compiles them for the user's GPU at first use."""

import functools
from pathlib import Path
from typing import NamedTuple

from fastrnn import _native
from fastrnn._backends.contract import GATES, Sizes
from fastrnn._backends.cuda import cache, nvrtc
from fastrnn._backends.cuda.card import Card

# As in csrc/cuda/launcher.h.
_ROUTES = ("persistent", "fused", "library")
_PRECISIONS = ("float32", "tf32", "float16", "bfloat16")

# Up to here the recurrent weights fit the registers. True float32 takes two for each.
_PERSISTENT_UP_TO = {"float32": 32, "tf32": 128, "float16": 128, "bfloat16": 128}
# Up to here a step is short enough that a second launch costs more than cuBLAS gains (an estimate).
FUSED_UP_TO = 256


class Configuration(NamedTuple):
    route: str
    cell: str
    precision: str
    hidden: int = 0  # rounded up to a multiple of 32; only the persistent route depends on it


def configure(cell: str, precision: str, sizes: Sizes) -> Configuration:
    if sizes.steps > 1 and sizes.hidden <= _PERSISTENT_UP_TO[precision]:
        return Configuration("persistent", cell, precision, (sizes.hidden + 31) // 32 * 32)
    fused = sizes.steps == 1 or sizes.hidden <= FUSED_UP_TO
    return Configuration("fused" if fused else "library", cell, precision)


@functools.cache
def load(card: Card, configuration: Configuration) -> object:
    """The launcher's handle on these kernels."""
    route, cell, precision, hidden = configuration
    cubin = build(card.compiler, card.arch, configuration)
    return _native.cuda_load(
        card.ordinal, cubin, _ROUTES.index(route), _PRECISIONS.index(precision), GATES[cell], hidden
    )


def build(compiler: nvrtc.Nvrtc, arch: int, configuration: Configuration) -> bytes:
    options = [
        "--std=c++17",
        "--device-as-default-execution-space",
        f"--gpu-architecture=sm_{arch}",
        f"-DFASTRNN_CELL={configuration.cell.title()}",
        f"-DFASTRNN_PRECISION={configuration.precision.title()}",
        f"-DFASTRNN_HIDDEN={configuration.hidden}",
    ]
    job = f"cuda/kernels/{configuration.route}.cu", sources(), options
    return cache.fetch(repr((compiler.version, job)), lambda: compiler.compile(*job))


@functools.cache
def sources() -> dict[str, str]:
    """By the names that they are included by."""
    here = Path(__file__).resolve().parent
    root = here / "csrc"  # where setup.py copies them
    if not root.is_dir():
        root = here.parents[2] / "csrc"  # a checkout, or an editable install
    paths = [root / "cells.h", *sorted((root / "cuda" / "kernels").iterdir())]
    return {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in paths}
