"""Compiles a file of kernels for the user's GPU at first use, and loads it."""

import functools
from pathlib import Path
from typing import NamedTuple

from fastrnn import _native
from fastrnn._kernels.cuda import cache, nvrtc
from fastrnn._kernels.cuda.card import Card


class Program(NamedTuple):
    """A `.cu` file of `csrc/cuda/kernels`, and what it is compiled for."""

    file: str
    cell: str
    precision: str
    constants: tuple[tuple[str, int], ...] = ()  # the macros FASTRNN_<name>


class Kernel(NamedTuple):
    program: Program
    name: str
    threads: int
    shared_bytes: int = 0  # dynamic


@functools.cache
def function(card: Card, kernel: Kernel) -> int:
    """Loads a kernel, and returns the driver's handle for it."""
    module = _module(card, kernel.program)
    return _native.cuda_function(context(card), module, kernel.name.encode(), kernel.shared_bytes)


def blocks_at_once(card: Card, kernel: Kernel) -> int:
    """Asks the driver how many blocks of a kernel the card runs at the same time."""
    launch = function(card, kernel), kernel.threads, kernel.shared_bytes
    return _native.cuda_occupancy(context(card), *launch) * card.multiprocessors


@functools.cache
def context(card: Card) -> int:
    return _native.cuda_context(card.ordinal)


@functools.cache
def _module(card: Card, program: Program) -> int:
    return _native.cuda_load(context(card), build(card.compiler, card.arch, program))


def build(compiler: nvrtc.Nvrtc, arch: int, program: Program) -> bytes:
    options = [
        "--std=c++17",
        "--device-as-default-execution-space",
        f"--gpu-architecture=sm_{arch}",
        f"-DFASTRNN_CELL={program.cell.title().replace('_', '')}",
        f"-DFASTRNN_PRECISION={program.precision.title()}",
        *(f"-DFASTRNN_{name}={value}" for name, value in program.constants),
    ]
    job = f"cuda/kernels/{program.file}.cu", sources(), options
    return cache.fetch(repr((compiler.version, job)), lambda: compiler.compile(*job))


@functools.cache
def sources() -> dict[str, str]:
    """Reads the kernels' sources, under the names by which they are included."""
    here = Path(__file__).resolve().parent
    root = here / "csrc"  # where setup.py copies them
    if not root.is_dir():
        root = here.parents[2] / "csrc"  # a checkout, or an editable install
    paths = [root / "cells.h", root / "scans.h", *sorted((root / "cuda" / "kernels").iterdir())]
    return {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in paths}
