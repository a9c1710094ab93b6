"""The C++ kernels of `csrc/cpu`, for float32 on the CPU."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from fastrnn import _native
from fastrnn._backends import forks
from fastrnn._backends.contract import Call, Gradients, Results, Sizes, addresses

# As in csrc/cpu/problem.h.
_CELLS = {"lstm": 0, "gru": 1}

INSTRUCTION_SETS = _native.instruction_sets()
instruction_set = 0  # the fastest; tests run the others


def _borrow_torch_threads() -> bool:
    """Lends the kernels the OpenMP pool that torch links, if it has one."""
    names = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
    for path in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"):
        try:
            library = ctypes.CDLL(str(path))
            entries = [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names]
        except (OSError, AttributeError):
            continue
        _native.use_openmp(*entries)
        return True
    return False


THREADED = _borrow_torch_threads()


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"expected tensors on the CPU, found them on {device}"
    if dtype != torch.float32:
        return f"expected torch.float32, found {dtype}"
    return None


def saved_layout(call: Call, sizes: Sizes) -> list[tuple[tuple[int, ...], torch.dtype]]:
    return [((sizes.steps, sizes.rows, 5 if call.c is None else 6, sizes.hidden), torch.float32)]


def forward(call: Call, sizes: Sizes, results: Results, saved: list[Tensor]) -> None:
    arrays = (call.bias_ih, call.bias_hh, call.h, call.c, *results)
    _native.cpu_forward(*_arguments(call, sizes, saved, arrays))


def backward(
    call: Call, sizes: Sizes, saved: list[Tensor], incoming: Results, grads: Gradients
) -> None:
    _native.cpu_backward(*_arguments(call, sizes, saved, (*incoming, *grads)))


def _arguments(
    call: Call, sizes: Sizes, saved: list[Tensor], rest: tuple[Tensor | None, ...]
) -> list[int]:
    inputs = (call.x, call.closed, call.weight_ih, call.weight_hh)
    return [
        instruction_set,
        torch.get_num_threads() if THREADED and not forks.in_child else 1,
        _CELLS[call.cell],
        *sizes[:4],
        call.batch_first,
        *addresses(*inputs, saved[0] if saved else None, *rest),
    ]
