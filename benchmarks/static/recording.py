"""Runs a call on CPU tensors as if they lay on an absent GPU, and records what it launches.

All is real down to the launch: the module, the choice of a route, and the compilers.
"""

import contextlib
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple
from unittest import mock

import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks.static import sass
from fastrnn import _native, _torch_private
from fastrnn._kernels import gpu
from fastrnn._kernels.cuda import arguments, card, nvrtc, programs
from fastrnn._kernels.triton import plan, toolchain
from fastrnn._ops import choice, preferences, verify

_REGISTERS, _SHARED_BYTES = (
    1 << 16,
    100 << 10,
)  # of a multiprocessor; an H100 has more of the latter


class Gpu(NamedTuple):
    arch: int
    multiprocessors: int


class Launch(NamedTuple):
    """A kernel of ours; or, without a CUBIN, a call of cuBLAS or an op of torch's."""

    name: str
    cubin: bytes | None = None
    blocks: int = 0
    shared_bytes: int = 0  # dynamic
    # How often the loops within a persistent kernel's step go round, the outermost first.
    trips: tuple[int, ...] = ()
    sizes: Mapping[str, int] = MappingProxyType({})  # a team's: its argument's, and its constants
    cooperative: bool = False


@contextlib.contextmanager
def launches_on(absent: Gpu, tf32: bool = True) -> Iterator[list[Launch]]:
    launches: list[Launch] = []
    with (
        mock.patch.dict(choice._PREFERRED, cpu=choice._PREFERRED["cuda"]),
        mock.patch.object(preferences, "load", return_value={}),
        mock.patch.object(verify, "fault", return_value=None),
        mock.patch.object(gpu, "allows_tf32", return_value=tf32),
        mock.patch.object(gpu, "device_refusal", return_value=None),
        # Or `_TorchOps` would turn the call from its eager path.
        mock.patch.object(_torch_private, "dispatch_mode_count", return_value=0),
        _cuda_recorded(absent, launches),
        _triton_recorded(absent, launches),
        _TorchOps(launches),
    ):
        choice.forget()
        try:
            yield launches
        finally:
            choice.forget()


class _AbsentCard(card.Card):
    def stream(self) -> int:
        return 0

    def blas(self) -> int:
        return 0


@contextlib.contextmanager
def _cuda_recorded(absent: Gpu, launches: list[Launch]) -> Iterator[None]:
    """Stands in for the C++ launcher, which only walks through the launches that it is given."""
    compiler = nvrtc.load()
    if isinstance(compiler, str):
        raise RuntimeError(compiler)

    def function(its_card: card.Card, kernel: programs.Kernel) -> Launch:
        cubin = programs.build(compiler, absent.arch, kernel.program)
        return Launch(kernel.name, cubin, sizes=dict(kernel.program.constants))

    def occupancy(context: int, kernel: Launch, threads: int, shared_bytes: int) -> int:
        used = sass.resources(kernel.cubin or b"")[kernel.name]
        by_registers = _REGISTERS // (threads * arguments.padded(used["registers"], 8))
        return min(by_registers, _SHARED_BYTES // (used["static_shared"] + shared_bytes + 1024))

    def enqueue(given: tuple[tuple[Any, ...], ...], stream: int, blas: int, packed: bytes) -> None:
        for kernel, *rest in given:
            if not isinstance(kernel, Launch):
                launches.append(Launch("gemm"))
                continue
            blocks, _, shared_bytes, _, _, cooperative = rest
            kernel = kernel._replace(
                blocks=blocks, shared_bytes=shared_bytes, cooperative=cooperative
            )
            if kernel.name.startswith("team_"):
                values = struct.unpack_from(f"{len(arguments.SIZES)}i", packed)
                kernel = kernel._replace(
                    sizes={**kernel.sizes, **dict(zip(arguments.SIZES, values, strict=True))}
                )
            launches.append(kernel)

    with (
        mock.patch.object(card, "find", return_value=_AbsentCard(0, *absent, compiler)),
        mock.patch.multiple(programs, function=function, context=lambda its_card: 0),
        mock.patch.multiple(
            _native,
            cuda_pass=lambda _, *given: given,
            cuda_enqueue=enqueue,
            cuda_occupancy=occupancy,
        ),
    ):
        yield


class _AbsentDriver(NamedTuple):
    arch: int

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0


@contextlib.contextmanager
def _triton_recorded(absent: Gpu, launches: list[Launch]) -> Iterator[None]:
    """Turns each launch into a compilation, with the constants and alignments of the real call."""

    def launcher(function: JITFunction, grid: tuple[int, ...]) -> Callable[..., None]:
        def record(*arguments: Any, **options: Any) -> None:
            kernel = function.warmup(*arguments, grid=grid, **options)
            given = dict(zip(function.arg_names, arguments, strict=False)) | options
            sizes = [given[name] for name in ("BLOCK_UNITS", "BLOCK_DEPTH") if name in given]
            trips = tuple(math.ceil(given["H"] / size) for size in sizes)
            cubin, shared = kernel.asm["cubin"], kernel.metadata.shared
            launches.append(Launch(kernel.name, cubin, math.prod(grid), shared, trips))

        return record

    triton.runtime.driver.set_active(_AbsentDriver(absent.arch))
    with (
        mock.patch.object(JITFunction, "__getitem__", launcher),
        mock.patch.object(toolchain, "refusal", return_value=None),
        mock.patch.object(plan, "has_large_shared_memory", return_value=absent.arch in (80, 90)),
        mock.patch.object(plan, "multiprocessors", return_value=absent.multiprocessors),
    ):
        yield


class _TorchOps(TorchDispatchMode):
    """Records each op of torch's that does more than allocate or view."""

    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if not (op.is_view or "empty" in name or name == "_unsafe_view"):
            self.launches.append(Launch(name))
        return op(*args, **(kwargs or {}))
