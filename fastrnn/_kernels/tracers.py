"""Finds the tool that is tracing a call. Some must see the registered ops, and some plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from fastrnn import _torch_private

TRANSFORM = "torch.func or forward-mode differentiation"
EXPORT = "a trace or an export, which has to run without fastrnn,"

_PLAIN = (Tensor, nn.Parameter)
_Tensors = tuple[Tensor | None, ...]


def absent(tensors: _Tensors) -> bool:
    """Tells whether nothing traces, so that the tensors' addresses may go straight to a kernel."""
    if (
        torch.compiler.is_dynamo_compiling()
        or _torch_private.MISSING
        or _torch_private.dispatch_mode_count()
        or _torch_private.in_function_mode()
        or _torch_private.in_func_transform()
        or _torch_private.forward_mode_level() >= 0
        or _torch_private.in_jit_trace()
    ):
        return False
    has_storage = _torch_private.has_storage
    for tensor in tensors:
        # The wrappers of `vmap` and `torch.func` have the plain type, and may outlive their call.
        if tensor is not None and (type(tensor) not in _PLAIN or not has_storage(tensor)):
            return False
    return True


def absent_from_backward(kept: _Tensors, grads: _Tensors) -> bool:
    """Like `absent`, but also false for a zero gradient with no memory, as `sgn` gives."""
    if not absent(kept + grads):
        return False
    return not any(grad is not None and _torch_private.is_zero_tensor(grad) for grad in grads)


def needing_plain_torch(tensors: Sequence[Tensor | None] = ()) -> str | None:
    """Names the tool that must not see our ops, if any."""
    if _torch_private.MISSING:  # torch.func refuses the ops, but forward mode would lose tangents
        if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
            return TRANSFORM
    elif _torch_private.in_func_transform() or _torch_private.forward_mode_level() >= 0:
        return TRANSFORM
    if torch.compiler.is_compiling():
        return EXPORT if _is_exporting(torch.compiler.is_dynamo_compiling()) else None
    return EXPORT if torch.jit.is_tracing() or any(map(_is_leapps, tensors)) else None


def in_strict_export() -> bool:
    return torch.compiler.is_dynamo_compiling() and _is_exporting(True)


def are_batched(grads: _Tensors) -> bool:
    """Tells whether a backward pass alone runs under a `vmap`, as for a vectorised Jacobian."""
    if torch.compiler.is_compiling() or _torch_private.MISSING:
        return False
    return _torch_private.in_func_transform() or any(
        grad is not None and _torch_private.is_legacy_batched(grad) for grad in grads
    )


def _is_leapps(tensor: Tensor | None) -> bool:
    """Recognises the tensors of Isaac Lab's exporter, which traces without telling torch."""
    return type(tensor).__module__.startswith("leapp.")


@_torch_private.constant_when_compiled
def _is_exporting(in_dynamo: bool) -> bool:
    """Tells an export from a compilation, which within Dynamo some versions confuse."""
    if in_dynamo and _torch_private.dynamo_exports():
        return True
    if hasattr(torch.compiler, "is_exporting"):  # new in 2.7, which misses a strict export
        return torch.compiler.is_exporting()
    return not in_dynamo  # without Dynamo, only exports compile
