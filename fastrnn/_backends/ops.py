"""The fast backends as two registered ops, the only way into a kernel.

An op checks its tensors and allocates its results; the fake version, which `torch.compile` traces,
is the same function without the kernel. Results that are None are left out of the returned list.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrnn._backends.contract import (
    Call,
    Gradients,
    KernelFailure,
    Kernels,
    Results,
    Sizes,
    check_limits,
    expect,
    measure,
)
from fastrnn._backends.registry import kernels_for

_CALL = (
    "str cell, bool batch_first, Tensor x, Tensor? closed, Tensor h, Tensor? c, "
    "Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh"
)
_FORWARD = f"forward(str backend, bool save, {_CALL}) -> Tensor[]"
_BACKWARD = (
    "backward(str backend, bool need_x, bool need_state, bool need_weights, Tensor[] saved, "
    f"Tensor? grad_out, Tensor? grad_h, Tensor? grad_c, {_CALL}) -> Tensor[]"
)


def _forward(launch: bool, backend: str, save: bool, *fields: Any) -> list[Tensor]:
    """Returns the output, the final state, then what was saved."""
    kernels, call, sizes = _admit(backend, fields)
    x, steps, rows, hidden = call.x, sizes.steps, sizes.rows, sizes.hidden
    results = Results(  # torch reads sizes faster one by one than as a tuple
        x.new_empty(rows, steps, hidden) if call.batch_first else x.new_empty(steps, rows, hidden),
        x.new_empty(rows, hidden),
        None if call.c is None else x.new_empty(rows, hidden),
    )
    layout = kernels.saved_layout(call, sizes) if save else []
    saved = [x.new_empty(*shape, dtype=dtype) for shape, dtype in layout]
    if launch and sizes.rows:
        _launch(kernels.forward, call, sizes, results, saved)
    return _present(results) + saved


def _backward(
    launch: bool,
    backend: str,
    need_x: bool,
    need_state: bool,
    need_weights: bool,
    saved: list[Tensor],
    *rest: Any,
) -> list[Tensor]:
    kernels, call, sizes = _admit(backend, rest[3:])
    x, state = call.x, (sizes.rows, sizes.hidden)
    incoming = Results(*_dense(rest[:3]))
    expect("grad_out", incoming.out, (*x.shape[:2], sizes.hidden), x.dtype, x.device)
    expect("grad_h", incoming.h, state, x.dtype, x.device)
    expect("grad_c", incoming.c, state, x.dtype, x.device)
    for tensor, (shape, dtype) in zip(saved, kernels.saved_layout(call, sizes), strict=True):
        expect("a saved tensor", tensor, shape, dtype, x.device)

    grads = Gradients(
        x.new_empty(*x.shape) if need_x else None,
        x.new_empty(*state) if need_state else None,
        x.new_empty(*state) if need_state and call.c is not None else None,
        x.new_empty(sum(sizes.weights)) if need_weights else None,
    )
    if launch and sizes.rows:
        _launch(kernels.backward, call, sizes, _dense(saved), incoming, grads)
    elif launch and grads.weights is not None:
        grads.weights.zero_()
    return _present(grads)


def _launch(kernel: Callable[..., None], *arguments: object) -> None:
    try:
        kernel(*arguments)
    except (MemoryError, torch.OutOfMemoryError):
        raise  # another backend would do no better
    except Exception as error:  # a compiler's, a driver's, or Triton's own
        raise KernelFailure(f"a kernel failed with {type(error).__name__}: {error}") from error


def _admit(backend: str, fields: tuple[Any, ...]) -> tuple[Kernels, Call, Sizes]:
    call = Call(*fields)
    sizes = measure(call)
    check_limits(sizes)  # before any copy
    for tensor in fields[2:]:
        if tensor is not None and not tensor.is_contiguous():
            call = Call(*fields[:2], *_dense(fields[2:]))
            break
    return kernels_for(backend, call.x.device, call.x.dtype), call, sizes


def _dense(tensors: Iterable[Tensor | None]) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


_library = torch.library.Library("fastrnn", "DEF")
for _schema, _function in ((_FORWARD, _forward), (_BACKWARD, _backward)):
    _name = _library.define(_schema)
    _library.impl(_name, partial(_function, True), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastrnn::{_name}", partial(_function, False), lib=_library)

forward = torch.ops.fastrnn.forward.default
backward = torch.ops.fastrnn.backward.default
