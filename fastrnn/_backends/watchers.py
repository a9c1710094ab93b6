"""The tools that watch a call. Some must see the registered ops in it, and some plain torch."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from fastrnn._backends.contract import constant_when_compiled

TRANSFORM = "torch.func or forward-mode differentiation"
EXPORT = "a trace or an export, which has to run without fastrnn,"

_PLAIN = (Tensor, nn.Parameter)
_has_storage = torch._C._has_storage
_is_batched = torch._C._functorch.is_legacy_batchedtensor


def absent(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether nothing watches, so that these tensors' addresses may go straight to a kernel."""
    if (
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    ):
        return False
    for tensor in tensors:
        # The wrappers of `vmap` and `torch.func` have the plain type, and may outlive their call.
        if tensor is not None and (type(tensor) not in _PLAIN or not _has_storage(tensor)):
            return False
    return True


def absent_from_backward(kept: tuple[Tensor | None, ...], grads: tuple[Tensor | None, ...]) -> bool:
    """A gradient may also be zeros without memory, as that of `sgn` is."""
    if not absent(kept + grads):
        return False
    return not any(grad is not None and grad._is_zerotensor() for grad in grads)


def active() -> str | None:
    """The tool that must see plain torch, if any."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return TRANSFORM
    if torch.jit.is_tracing() or (torch.compiler.is_compiling() and _is_exporting()):
        return EXPORT
    return None


def batches(grads: tuple[Tensor | None, ...]) -> bool:
    """Whether a backward pass alone runs under a `vmap`, as for a vectorised Jacobian."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._are_functorch_transforms_active() or any(
        grad is not None and _is_batched(grad) for grad in grads
    )


@constant_when_compiled
def _is_exporting() -> bool:
    """Runs outside Dynamo, which in some versions takes every compilation for an export."""
    if hasattr(torch.compiler, "is_exporting"):  # since torch 2.7
        return torch.compiler.is_exporting()
    from torch._dynamo import symbolic_convert

    translator = getattr(symbolic_convert.tls, "current_tx", None)
    return translator is None or bool(translator.export)  # without Dynamo, only exports compile
