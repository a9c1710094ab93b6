"""The terms in which a route describes a pass: its scratch memory and its launches."""

from typing import NamedTuple

import torch

from fastrnn._kernels.cuda.programs import Kernel


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    first: int = 0  # with `last`, the range of steps
    last: int = 0
    cooperative: bool = False  # all blocks run at once, so they may wait for each other


class Matrix(NamedTuple):
    """A row-major matrix that begins at the element `first` of an array."""

    array: str
    stride: int
    first: int = 0
    dtype: torch.dtype | None = None  # unless it is the job's
    transposed: bool = False

    def t(self) -> "Matrix":
        return self._replace(transposed=not self.transposed)


class Gemm(NamedTuple):
    """`c[rows, columns] = a[rows, depth] b[depth, columns]`, by cuBLAS."""

    c: Matrix
    a: Matrix
    b: Matrix
    rows: int
    columns: int
    depth: int


class Schedule(NamedTuple):
    launches: list[Launch | Gemm]
    scratch: dict[str, int]  # in bytes
    sizes: dict[str, int]  # those of `arguments.SIZES` that the route sets; the others are zero
    aligned: tuple[str, ...] = ()  # the caller's arrays that its kernels load 16 bytes at a time


class Needs(NamedTuple):
    """The gradients that a backward pass must give."""

    x: bool
    state: bool
    weights: bool
