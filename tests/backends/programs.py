"""Lists the programs that Triton would compile for some calls, and runs none of them."""

import contextlib
import inspect
from unittest import mock

import torch

from fastrnn._kernels.triton.kernels import gemm

MASKS = ("done", "reset")  # the only pointers for whose alignment no kernel is specialised


@contextlib.contextmanager
def triton_programs():
    """Triton compiles anew for each constant, option, None, dtype and alignment to 16 bytes."""
    programs = set()

    def launcher(kernel, grid):
        def record(*arguments, **options):
            key = [kernel.fn.__name__, *options.items()]
            parameters = inspect.signature(kernel.fn).parameters.values()
            for parameter, value in zip(parameters, arguments, strict=False):
                if isinstance(value, torch.Tensor):
                    key.append((value.dtype, parameter.name in MASKS or value.data_ptr() % 16 == 0))
                elif value is None or parameter.annotation is not parameter.empty:
                    key.append(value)
            programs.add(tuple(key))

        return record

    with mock.patch.object(type(gemm.project), "__getitem__", launcher):
        yield programs
