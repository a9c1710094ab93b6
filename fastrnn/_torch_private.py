"""All that fastrnn uses of torch's private names.

A later torch may drop any of them. Each then has a stand-in, or is None, so that its absence costs
only the feature named above it. Use them as `_torch_private.name`, at the time of the call.

Not here: the protected members of `nn.RNNBase`, which our layers inherit.
"""

import functools
import operator
from typing import Any, Protocol, TypeVar

import torch
from torch.autograd import forward_ad

_Function = TypeVar("_Function")


class _Decorator(Protocol):
    def __call__(self, function: _Function, /) -> _Function: ...


def _find(path: str, stand_in: Any = None) -> Any:
    """`torch.<path>`, in a module that `import torch` has loaded."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return stand_in


def _yes(*arguments: object) -> bool:
    return True


def _no(*arguments: object) -> bool:
    return False


# The eager call's short way to a kernel. Each stand-in gives the answer that sends a call the long
# way, through the registered ops.
dispatch_mode_count = _find("_C._len_torch_dispatch_stack", _yes)
in_function_mode = _find("_C._is_torch_function_mode_enabled", _yes)
in_jit_trace = _find("_C._is_tracing", _yes)
in_autocast = _find("_C._is_any_autocast_enabled", _yes)
has_storage = _find("_C._has_storage", _no)
is_zero_tensor = _find("Tensor._is_zerotensor", _yes)

# `torch.func`, and vectorised Jacobians.
in_func_transform = _find("_C._are_functorch_transforms_active", _no)
is_legacy_batched = _find("_C._functorch.is_legacy_batchedtensor", _no)

# Forward-mode differentiation, outside which this is -1.
forward_mode_level = functools.partial(getattr, forward_ad, "_current_level", -1)

# `torch.jit.script` of a model that holds a layer.
overload_method: _Decorator = _find("_jit_internal._overload_method", lambda method: method)

# Keeping Dynamo out of a layer at which it has broken its graph. Without this it compiles longer.
set_eval_frame = _find("_C._dynamo.eval_frame.set_eval_frame", lambda callback: None)

# The tf32 flag of recurrent layers: the first exists since torch 2.9.
fp32_precision = _find("_C._get_fp32_precision_getter")
cudnn_allows_tf32 = _find("_C._get_cudnn_allow_tf32", lambda: torch.backends.cudnn.allow_tf32)

# A stream's handle, without the time that a `torch.cuda.Stream` takes to build.
current_raw_stream = _find(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)

# An agent's CUDA graphs. Without these its first look at a function fails, and it stays eager.
DispatchMode = _find("utils._python_dispatch.TorchDispatchMode", object)
pytree = _find("utils._pytree")

# Freeing the memory of a capture that has failed. The second is the first's older name.
end_allocating_to_pool = _find(
    "_C._cuda_endAllocateToPool", _find("_C._cuda_endAllocateCurrentStreamToPool", _no)
)
release_pool = _find("_C._cuda_releasePool", _no)

# One launch for a list of tensors.
foreach_norm = _find("_foreach_norm", lambda tensors: [tensor.norm() for tensor in tensors])
foreach_copy_ = _find("_foreach_copy_", lambda *lists: list(map(torch.Tensor.copy_, *lists)))
foreach_lerp_ = _find(
    "_foreach_lerp_", lambda own, ends, w: [a.lerp_(b, w) for a, b in zip(own, ends, strict=True)]
)


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def dynamo_exports() -> bool | None:
    """Whether Dynamo is tracing for a strict export, or None if it is not tracing at all."""
    translator = _find("_dynamo.symbolic_convert.tls.current_tx")
    return None if translator is None else bool(getattr(translator, "export", False))
