"""Collects the private names of torch that fastrnn uses, except those inherited from `RNNBase`.

A name that a later torch has dropped is None here, and is listed in `MISSING`. If any is missing,
layers reach their kernels through the registered ops, and agents capture no graphs.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

_Function = TypeVar("_Function")
MISSING: list[str] = []


def _find(*paths: str) -> Any:
    """Returns `torch.<path>` for the first path that exists. The others are its older names."""
    for path in paths:
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(path)(torch)
    MISSING.append(paths[0])
    return None


def _find_in_cuda(*paths: str) -> Any:
    """Looks up a name that only torch's GPU builds have. Other builds get None."""
    return _find(*paths) if torch.backends.cuda.is_built() else None


# Layers. These tell an eager call whether its tensors' addresses may go straight to a kernel.
dispatch_mode_count = _find("_C._len_torch_dispatch_stack")
in_function_mode = _find("_C._is_torch_function_mode_enabled")
in_jit_trace = _find("_C._is_tracing")
in_autocast = _find("_C._is_any_autocast_enabled")
in_func_transform = _find("_C._are_functorch_transforms_active")
has_storage = _find("_C._has_storage")
is_zero_tensor = _find("Tensor._is_zerotensor")
is_legacy_batched = _find("_C._functorch.is_legacy_batchedtensor")
_find("autograd.forward_ad._current_level")  # -1 outside forward mode; read at each call
forward_mode_level = functools.partial(getattr, forward_ad, "_current_level")

overload_method: Callable[[_Function], _Function]
overload_method = _find("_jit_internal._overload_method") or (lambda method: method)
set_eval_frame = _find("_C._dynamo.eval_frame.set_eval_frame")
current_raw_stream = _find_in_cuda("_C._cuda_getCurrentRawStream")
# Before torch 2.9, one public flag serves all of cuDNN.
fp32_precision = _find("_C._get_fp32_precision_getter") if torch.__version__ >= "2.9" else None


def constant_when_compiled(function: _Function) -> _Function:
    """Marks a function as `torch.compiler.assume_constant_result` does, without its slow import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def dynamo_exports() -> bool:
    """Tells whether Dynamo is tracing for a strict export. Call it only while Dynamo traces."""
    return bool(torch._dynamo.symbolic_convert.tls.current_tx.export)


# A module's own tables, without the walk that `parameters()` and its like make.
parameters_of = operator.attrgetter("_parameters")
buffers_of = operator.attrgetter("_buffers")
children_of = operator.attrgetter("_modules")

# Graphs.
DispatchMode: Any = _find("utils._python_dispatch.TorchDispatchMode") or object
pytree = _find("utils._pytree")
schema_of = operator.attrgetter("_schema")  # of an op
hooks_of_module = operator.attrgetter(
    "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
)
hooks_of_optimizer = operator.attrgetter("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
hooks_of_tensor = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
GLOBAL_MODULE_HOOKS = [
    _find(f"nn.modules.module._global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]
storage_expired = _find("UntypedStorage._expired")  # `StorageWeakRef.expired`, with no frame
begin_allocating_to_pool = _find_in_cuda("_C._cuda_beginAllocateCurrentStreamToPool")
end_allocating_to_pool = _find_in_cuda(
    "_C._cuda_endAllocateToPool", "_C._cuda_endAllocateCurrentStreamToPool"
)
release_pool = _find_in_cuda("_C._cuda_releasePool")

# Agents, which cannot do without these. torch documents the foreach ops, despite the underscore.
foreach_norm = _find("_foreach_norm")
foreach_copy_ = _find("_foreach_copy_")
foreach_lerp_ = _find("_foreach_lerp_")
unfinished_steps_of = operator.attrgetter("_per_optimizer_states")  # of an enabled GradScaler
writes_to = operator.attrgetter("_version")  # how often a tensor has been changed in place
LAST_RATES = "_last_lr"  # a scheduler's list, in its `state_dict` too


def stand_in_for(optimizer: Any, twin: Any) -> None:
    """Tells a `GradScaler` that `twin` skips bad steps, and schedulers that `optimizer` ran."""
    twin._step_supports_amp_scaling, optimizer._opt_called = True, True
