"""Compares a backend with the reference on a small problem.

GPU kernels are compiled on the user's machine, for a card that they may never have run on. So each
must pass a trial before its first use.
"""

import concurrent.futures
import operator
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastrnn._backends import autograd, reference
from fastrnn._backends.contract import FEW_ROWS, GATES, MANY_ROWS, Call

# Relative to the reference in float64. Below float32, eight times an operand's rounding step.
TOLERANCES = {"float32": 1e-4, "tf32": 2**-8, "float16": 2**-8, "bfloat16": 2**-5}


class Trial(NamedTuple):
    """A small problem that launches the same kernels, with the same settings, as some call."""

    device: torch.device
    dtype: torch.dtype
    cell: str
    steps: int
    rows: int
    inputs: int
    hidden: int
    bias: bool
    gradients: bool


def describe(call: Call) -> tuple[str, int, int, int, int, bool, bool]:
    """A call's `Trial` without the device and the dtype, as constants to `torch.compile`."""
    x = call.x
    steps, rows = (x.shape[1], x.shape[0]) if call.batch_first else x.shape[:2]
    return (
        call.cell,
        1 if steps == 1 else 3,
        FEW_ROWS - 1 if rows <= FEW_ROWS else MANY_ROWS,
        operator.index(call.weight_ih.shape[1]),
        operator.index(call.weight_hh.shape[1]),
        call.bias_ih is not None,
        autograd.is_needed(call),
    )


def error(backend: str, trial: Trial) -> float:
    """The worst relative error among the results and their gradients, or NaN.

    A new thread leaves behind the caller's inference mode, autocast, hooks, dispatch modes and
    stream. The random state is not touched.
    """
    outcome: concurrent.futures.Future[float] = concurrent.futures.Future()

    def work() -> None:
        try:
            with torch.inference_mode(False), torch.enable_grad():
                outcome.set_result(_error(backend, trial))
        except BaseException as failure:
            outcome.set_exception(failure)

    try:
        threading.Thread(target=work).start()
    except RuntimeError:  # Python 3.12 starts none once the main thread has ended
        work()
    return outcome.result()


def _error(backend: str, trial: Trial) -> float:
    run = reference.run if backend == "reference" else lambda call: autograd.run(backend, call)
    # The caller may be autograd's own thread, which could not run our backward while it waits.
    with torch.autograd.set_multithreading_enabled(False):
        found = _solve(run, trial, trial.dtype)
        expected = _solve(reference.run, trial, torch.float64)
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max().cpu())  # unlike Python's max, it keeps a NaN


def _solve(
    run: Callable[[Call], tuple[Tensor, list[Tensor]]], trial: Trial, dtype: torch.dtype
) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    device, _, cell, steps, rows, inputs, hidden, bias, gradients = trial

    def draw(*shape: int, scale: float = 1.0, low: float = -1.0) -> Tensor:
        values = torch.empty(shape, device="cpu").uniform_(low * scale, scale, generator=generator)
        return values.to(trial.dtype).to(device, dtype).requires_grad_(gradients)

    width, scale = GATES[cell] * hidden, 2 / (inputs + hidden) ** 0.5
    closed = torch.rand(steps + 1, rows, generator=generator, device="cpu") < 0.25
    call = Call(
        cell, False, draw(steps, rows, inputs), closed.to(device),
        draw(rows, hidden), draw(rows, hidden) if cell == "lstm" else None,
        draw(width, inputs, scale=scale), draw(width, hidden, scale=scale),
        *(draw(width, scale=scale) if bias else None for _ in range(2)),
    )  # fmt: skip
    out, state = run(call)
    results = [out, *state]
    if gradients:
        leaves = [field for field in call if isinstance(field, Tensor) and field.requires_grad]
        # Of one sign, or at H=1 a gradient might cancel to nothing, and have no relative error.
        incoming = [draw(*result.shape, low=0).detach() for result in results]
        results += torch.autograd.grad(results, leaves, incoming)
    return [result.detach().double() for result in results]
