"""The one place where a layer's call turns off for torch's tracing tools.

    TorchScript   compiles the layer down to `_attempt`, and there takes torch's own layer
    torch.fx      gets one node, in `_forward_in_python`
    Dynamo        is kept out, there too, of a layer at which it has broken its graph

A tool that follows a call into the backends, as it does with the functions, turns off at the first
branch of `_ops.attempt`. The methods that TorchScript compiles must keep to its Python.
"""

# Two methods lack the type of their result, which differs by cell, so that TorchScript infers it.
# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN202

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.utils.rnn import PackedSequence

from fastrnn import _torch_private
from fastrnn._checks import check_tensor, unpack_state
from fastrnn._torch_layer import TorchLayer

Hx = Tensor | tuple[Tensor, Tensor] | None
Results = tuple[Tensor, list[Tensor]]  # the output, and the final state as [h, c] or [h]


class Traceable(TorchLayer):
    """Lies between a layer's `forward` and its `_run`, and between that and the backends."""

    _run: Callable[..., Results]
    _attempt_on_backends: Callable[..., Results | None]

    def _forward_tensor(self, x: Tensor, hx: Hx, done: Tensor | None, reset: Tensor | None):
        if torch.jit.is_scripting():
            out, state = self._run(x, _as_list(hx), done, reset)
            return out, self._as_hx(state)
        else:
            return self._forward_in_python(self._run, x, hx, done, reset)

    def _forward_packed(self, x: PackedSequence, hx: Hx, done: Tensor | None, reset: Tensor | None):
        if torch.jit.is_scripting():
            out, state = self._run_packed(x, _as_list(hx), done, reset)
            return out, self._as_hx(state)
        else:
            return self._forward_in_python(self._run_packed, x, hx, done, reset)

    def _forward_in_python(
        self, run: Callable[..., Any], x: Any, hx: Any, done: Tensor | None, reset: Tensor | None
    ) -> Any:
        if not isinstance(x, (Tensor, PackedSequence)):
            if isinstance(x, fx.Proxy):  # fx grants one node unasked only to torch's own modules
                path = x.tracer.path_of_module(self)  # type: ignore[attr-defined]
                return x.tracer.create_proxy("call_module", path, (x, hx, done, reset), {})
            check_tensor("input", x)
        # Once Dynamo has broken its graph at this layer, it would compile each helper by itself.
        # `torch.compiler.disable` takes a second to import, and would forbid a whole graph too.
        set_compiler = _torch_private.set_eval_frame
        compiler = None if torch.compiler.is_dynamo_compiling() else set_compiler(None)
        try:
            given = None if hx is None else unpack_state(self.mode.lower(), hx)
            out, state = run(x, given, done, reset)
            return out, state[0] if len(state) == 1 else tuple(state)
        finally:
            if compiler is not None:
                set_compiler(compiler)

    def _attempt(
        self, index: int, x: Tensor, done: Tensor | None, reset: Tensor | None, state: list[Tensor]
    ) -> Results | None:
        """One layer in one direction, or None if it is left to torch's own layer."""
        if torch.jit.is_scripting():
            if index == 0:
                self._check_torch_may_serve("a scripted module")
                self._check(x, state, None)
            return None
        else:
            return self._attempt_on_backends(index, x, done, reset, state)


def _as_list(hx: Hx) -> list[Tensor] | None:
    """`unpack_state` for a script, whose compiler has checked the types."""
    if hx is None:
        return None
    elif isinstance(hx, Tensor):
        return [hx]
    else:
        return [hx[0], hx[1]]
