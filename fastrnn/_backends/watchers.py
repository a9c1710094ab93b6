"""The tools that watch a call, and have to see plain torch in it."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastrnn._backends.contract import constant_when_compiled

TRANSFORM = "torch.func or forward-mode differentiation"
EXPORT = "a trace or an export, which has to run without fastrnn,"


def active() -> str | None:
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return TRANSFORM
    if torch.jit.is_tracing() or (torch.compiler.is_compiling() and _is_exporting()):
        return EXPORT
    return None


def batches(grads: tuple[Tensor | None, ...]) -> bool:
    """Whether a backward pass alone runs under a `vmap`, as for a vectorised Jacobian."""
    if torch.compiler.is_compiling():
        return False
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    return torch._C._are_functorch_transforms_active() or any(
        grad is not None and is_batched(grad) for grad in grads
    )


@constant_when_compiled
def _is_exporting() -> bool:
    """Runs outside Dynamo, which in some versions takes every compilation for an export."""
    if hasattr(torch.compiler, "is_exporting"):  # since torch 2.7
        return torch.compiler.is_exporting()
    from torch._dynamo import symbolic_convert

    translator = getattr(symbolic_convert.tls, "current_tx", None)
    return translator is None or bool(translator.export)  # without Dynamo, only exports compile
