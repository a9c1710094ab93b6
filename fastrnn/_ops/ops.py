"""Registers the kernels as two ops, for `torch.compile`, dispatch modes and tensor subclasses.

`backend` is a backend with kernels, or one of its routes. The fake version of an op is the same
plan without its launcher. Results that are None are left out of the returned list.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrnn._kernels.contract import Call, Job, Results
from fastrnn._ops import choice, shapes
from fastrnn._ops.launch import Plan

_CALL = (
    "str cell, bool batch_first, Tensor x, Tensor? done, Tensor? reset, Tensor h, Tensor? c, "
    "Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh"
)
_FORWARD = f"forward(str backend, str precision, bool save, {_CALL}) -> Tensor[]"
_BACKWARD = (
    "backward(str backend, str precision, bool need_x, bool need_state, bool need_weights, "
    f"Tensor[] saved, Tensor? grad_out, Tensor? grad_h, Tensor? grad_c, {_CALL}) -> Tensor[]"
)


def _forward(launch: bool, backend: str, precision: str, save: bool, *fields: Any) -> list[Tensor]:
    """Returns the output and the final state, and with `save` the arrays that backward needs."""
    call = Call(*fields)
    results, saved = _plan(launch, backend, precision, save, call).forward(call)
    return _present(results) + saved


def _backward(launch: bool, backend: str, precision: str, *rest: Any) -> list[Tensor]:
    needs, saved, incoming, call = rest[:3], rest[3], Results(*rest[4:7]), Call(*rest[7:])
    plan = _plan(launch, backend, precision, True, call)
    return _present(plan.backward(call, saved, incoming, needs))


def _plan(launch: bool, name: str, precision: str, gradients: bool, call: Call) -> Plan:
    job = shapes.describe(call)
    if {job.precision, precision} <= {"float32", "tf32"}:  # the flag may have changed since
        job = job._replace(precision=precision)
    job = job._replace(gradients=gradients)
    if not launch:
        shapes.check_limits(shapes.measure(call))
        return Plan(job, choice.loaded(name).saved_layout(job), None)
    return plan_for(name, job, call)


def plan_for(name: str, job: Job, call: Call | None = None) -> Plan:
    """Returns the plan of the backend that an op names."""
    chosen = choice.choose(name, job, call)
    if chosen is None:
        raise ValueError(f"expected a backend with kernels for this call, found {name!r}")
    return chosen.plan


def _present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def register(schema: str, function: Callable[..., list[Tensor]]) -> Any:
    """Defines an op. `function` takes whether to launch, and then the op's arguments."""
    name = _library.define(schema)
    _library.impl(name, partial(function, True), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastrnn::{name}", partial(function, False), lib=_library)
    return getattr(torch.ops.fastrnn, name).default


_library = torch.library.Library("fastrnn", "DEF")
forward, backward = register(_FORWARD, _forward), register(_BACKWARD, _backward)
