"""Records the memory, Python values and hooks that a watched call used, besides its arguments."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fastrnn import _torch_private
from fastrnn._rl.graphs.conditions import modules_in
from fastrnn._rl.graphs.user_code import UserCode, Values
from fastrnn._rl.graphs.watch import Watch


class Footprint:
    def __init__(self, watch: Watch, function: object) -> None:
        code, owners = UserCode(watch.callers, function), watch.callers.owners()
        self.values, self._outputs = Values(code.inputs), code.outputs
        self.written = watch.before.tensors()
        self._storages = [StorageWeakRef(t.untyped_storage()) for t in watch.given() if t.is_cuda]
        self._handles = [storage.cdata for storage in self._storages]

        modules = modules_in(owners)
        self._weights = _weights_in(modules, watch.given()) if watch.differentiates else []
        optimizers = [owner for owner in owners if isinstance(owner, Optimizer)]
        self._hook_tables = [
            *_torch_private.GLOBAL_MODULE_HOOKS,
            *_global_optimizer_hooks(),
            *itertools.chain(*map(_torch_private.hooks_of_module, modules)),
            *itertools.chain(*map(_torch_private.hooks_of_optimizer, optimizers)),
        ]

    def change(self) -> str | None:
        """Returns the name of a value that the call read, and that has changed or been freed."""
        freed = any(map(_torch_private.storage_expired, self._handles))
        return self.values.changed() or ("a tensor that it reads" if freed else None)

    def hook(self) -> object | None:
        """Returns a hook that the call would fire, or None.

        torch's own hooks only issue ops, so they do not count.
        """
        of_weights = itertools.chain(*map(_torch_private.hooks_of_tensor, self._weights))
        for table in filter(None, itertools.chain(self._hook_tables, of_weights)):
            for hook in table.values():
                if not type(hook).__module__.startswith("torch.nn.utils."):
                    return hook  # type: ignore[no-any-return]
        return None

    def leaving(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """Makes the call. Returns its result, and a function that repeats its effects on Python.

        Those effects are setting the weights' `grad`, and attributes such as a model's last
        distribution.
        """
        attributes = [(table, name, table.get(name)) for table, name in self._outputs]
        gradients = [(weight, weight.grad) for weight in self._weights]
        returned = call()
        attributes = [
            (t, name, t[name]) for t, name, old in attributes if t.get(name, old) is not old
        ]
        gradients = [(weight, weight.grad) for weight, old in gradients if weight.grad is not old]

        def leave_again() -> None:
            for table, name, value in attributes:
                table[name] = value
            for weight, gradient in gradients:
                if weight.grad is not gradient:
                    weight.grad = gradient

        return returned, leave_again


def _weights_in(modules: list[nn.Module], tensors: list[Tensor]) -> list[Tensor]:
    """Lists the modules' parameters and those among the tensors, each once."""
    weights = [w for module in modules for w in _torch_private.parameters_of(module).values()]
    weights += [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
    return list({id(w): w for w in weights if w is not None}.values())


def _global_optimizer_hooks() -> Iterator[Any]:
    """Yields torch's two tables of global optimizer hooks, found through a hook's handle."""
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda *_: None) as handle:
            table = handle.hooks_dict_ref()
        yield table
