"""Hands a route's schedules to the launcher once, and then only the addresses of each call."""

import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrnn import _native
from fastrnn._kernels import gpu
from fastrnn._kernels.contract import Call, Gradients, Results, addresses
from fastrnn._kernels.cuda import arguments, programs
from fastrnn._kernels.cuda.arguments import PIECE_BYTES, Geometry, padded
from fastrnn._kernels.cuda.schedule import Gemm, Launch, Matrix, Needs, Schedule

# cuBLAS's numbers for the dtypes and compute types. Every compute type here sums in float32.
_DTYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE = {"float16": 68, "bfloat16": 68, "float32": 69, "tf32": 77}
_SCRATCH_ALIGNMENT = 256  # bytes; as torch's own arrays have, which cuBLAS is tuned for


class CudaLauncher:
    def __init__(
        self, geometry: Geometry, forward: Schedule, backward: Callable[[Needs], Schedule]
    ) -> None:
        self._card, self._geometry, self._schedule_backward = geometry.card, geometry, backward
        self._forward = _Pass(geometry, arguments.FORWARD, forward)
        self._backward: dict[tuple[bool, bool, bool], _Pass] = {}
        self._has_c, self._has_transposed = geometry.cell.states == 2, geometry.fits_on_chip

    def forward(self, call: Call, results: Results, saved: list[Tensor]) -> None:
        inputs = call.done, call.reset, call.bias_ih, call.bias_hh, call.h, call.c
        own, blas = self._forward, 0
        if own.uses_blas:
            gpu.ensure_context(call.x)
            blas = self._card.blas()
        tensors = *self._layer(call, saved), *inputs, *results
        own.enqueue(tensors, addresses(*tensors), self._card.stream(), blas)

    def backward(
        self, call: Call, saved: list[Tensor], incoming: Results, grads: Gradients
    ) -> None:
        needs = grads.x is not None, grads.h is not None, grads.weights is not None
        if needs not in self._backward:
            schedule = self._schedule_backward(Needs(*needs))
            self._backward[needs] = _Pass(self._geometry, arguments.BACKWARD, schedule)
        saved = gpu.aligned(saved)  # a hook on saved tensors may have moved them
        own, blas = self._backward[needs], 0
        if own.uses_blas:
            gpu.ensure_context(call.x)
            blas = self._card.blas()
        tensors = *self._layer(call, saved), *incoming, *grads
        own.enqueue(tensors, addresses(*tensors), self._card.stream(), blas)

    def _layer(self, call: Call, saved: list[Tensor]) -> tuple[Tensor | None, ...]:
        inputs = call.x, call.weight_ih, call.weight_hh
        if not saved:
            return *inputs, None, None, None, None, None
        c = saved[2] if self._has_c else None
        return (
            *inputs,
            saved[1],
            c,
            saved[0],
            saved[-2] if self._has_transposed else None,
            saved[-1],
        )


class _Pass:
    def __init__(self, geometry: Geometry, fields: tuple[str, ...], schedule: Schedule) -> None:
        self._card, self._geometry, self._fields = geometry.card, geometry, fields
        self._pack = struct.Struct(f"{len(arguments.SIZES)}i{len(fields)}P").pack
        known = vars(geometry) | schedule.sizes
        self._sizes = [known.get(name, 0) for name in arguments.SIZES]
        self._aligned = [fields.index(name) for name in schedule.aligned]
        self._scratch, end = [], 0
        for name, size in schedule.scratch.items():
            self._scratch.append((fields.index(name), end))
            end += padded(size, _SCRATCH_ALIGNMENT)
        self._scratch_elements = end // geometry.element_bytes
        self.uses_blas = any(isinstance(launch, Gemm) for launch in schedule.launches)
        self._launches = _native.cuda_pass(
            programs.context(self._card), *map(self._members, schedule.launches)
        )

    def enqueue(self, tensors: tuple[Any, ...], arrays: list[int], stream: int, blas: int) -> None:
        """Launches the pass. Its first fields are `tensors`, at `arrays`, and the rest scratch."""
        arrays += [0] * (len(self._fields) - len(tensors))
        copies = []
        for field in self._aligned:
            if arrays[field] % PIECE_BYTES:  # rare with such sizes, as in a hand-made flat buffer
                copies.append(tensors[field].clone())
                arrays[field] = copies[-1].data_ptr()
        scratch = tensors[0].new_empty(self._scratch_elements)
        first = scratch.data_ptr()
        for field, offset in self._scratch:
            arrays[field] = first + offset
        _native.cuda_enqueue(self._launches, stream, blas, self._pack(*self._sizes, *arrays))

    def _members(self, launch: Launch | Gemm) -> tuple[int, ...]:
        """Lists the members of a launch's struct in `csrc/cuda/launcher.h`."""
        if isinstance(launch, Launch):
            kernel, blocks, *steps = launch
            function = programs.function(self._card, kernel)
            return function, blocks, kernel.threads, kernel.shared_bytes, *steps
        matrices = (
            member for matrix in (launch.c, launch.a, launch.b) for member in self._matrix(matrix)
        )
        return _COMPUTE[self._geometry.precision], *matrices, *launch[3:]

    def _matrix(self, matrix: Matrix) -> tuple[int, ...]:
        field = struct.calcsize(f"{len(arguments.SIZES)}i{self._fields.index(matrix.array)}P")
        dtype = matrix.dtype or self._geometry.job.dtype
        offset = matrix.first * dtype.itemsize
        return field, offset, _DTYPES[dtype], matrix.stride, matrix.transposed
