"""Compares a route with the reference on a small job.

GPU kernels are compiled on the user's machine, for a card that they may never have run on. So each
is checked there before its first use.
"""

import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastrnn._cells import CELLS
from fastrnn._kernels import reference
from fastrnn._kernels.contract import Call, Job, KernelFailure, MeetingRoute, Results
from fastrnn._kernels.scan import reference as scan_reference
from fastrnn._kernels.scan.contract import SCANS, ScanCall
from fastrnn._ops import scan_check, shapes
from fastrnn._ops.launch import Candidate

# Relative to the reference in float64. Below float32, eight times an operand's rounding step.
TOLERANCES = {"float32": 1e-4, "tf32": 2**-8, "float16": 2**-8, "bfloat16": 2**-5}

_RACE_STEPS, _RACE_REPEATS = 6, 3


class DeviceFault(RuntimeError):
    """A kernel broke the device's context, so that this process can run nothing more there."""


def fault(candidate: Candidate) -> str | None:
    """Says what is wrong with a route at this job, or returns None."""
    try:
        found = error(candidate)
    except KernelFailure as failure:
        return str(failure)
    if found <= TOLERANCES[candidate.job.precision]:
        return None
    job = in_words(candidate.job)
    return f"its kernels differ from the reference by {found:.1e} on this machine, for {job}"


def error(candidate: Candidate) -> float:
    """Measures the worst relative error among a route's results and gradients, or NaN."""

    def measure() -> float:
        if isinstance(candidate.route, MeetingRoute):
            _look_for_a_race(candidate, candidate._replace(route=candidate.route.in_steps))
        return _compare(candidate.job, candidate)

    return _on_a_new_thread(measure)


def error_of_the_reference(job: Job) -> float:
    """Measures the error of the reference itself, on the job's device and in its dtype."""
    return _on_a_new_thread(lambda: _compare(job, None))


def worst_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the largest error over an expected tensor's norm, or NaN. A norm may be zero."""
    pairs = zip(found, expected, strict=True)
    errors = [(a.double() - b).norm() / b.norm().clamp(min=1e-300) for a, b in pairs]
    return float(torch.stack(errors).max())  # unlike Python's max, it keeps a NaN


def in_words(job: Job) -> str:
    steps, rows, inputs, hidden, _ = job.sizes
    words = f"{job.cell.upper()},B={rows},T={steps},I={inputs},H={hidden} in {job.precision}"
    return words if job.gradients else f"{words} without gradients"


def _on_a_new_thread(work: Callable[[], float]) -> float:
    """Runs `work` away from the caller's inference mode, autocast, hooks, modes and stream."""
    outcome: concurrent.futures.Future[float] = concurrent.futures.Future()

    def in_plain_modes() -> None:
        try:
            # The caller may be autograd's own thread, which can run no backward while it waits.
            alone = torch.autograd.set_multithreading_enabled(False)
            with alone, torch.inference_mode(False), torch.no_grad():
                outcome.set_result(work())
        except BaseException as failure:
            outcome.set_exception(failure)

    try:
        threading.Thread(target=in_plain_modes).start()
    except RuntimeError:  # Python 3.12 starts none once the main thread has ended
        in_plain_modes()
    return outcome.result()


def _compare(job: Job, candidate: Candidate | None) -> float:
    is_scan = job.cell in SCANS
    draw: Any = scan_check.draw if is_scan else _draw
    by_kernels: Any = scan_check.by_kernels if is_scan else _by_kernels
    call, incoming = draw(job)
    exact_call = call._make(_moved(call, torch.float64))
    exact_incoming = _moved(incoming, torch.float64)
    # These copies wait for the device, so an earlier kernel's fault shows here and is not ours.
    call, incoming = call._make(_moved(call, job.device)), _moved(incoming, job.device)
    if candidate is None:
        found = _moved(_by_reference(job, call, incoming), "cpu")
    else:
        try:
            found = _moved(by_kernels(candidate, call, incoming), "cpu")
        except Exception:
            _raise_if_the_device_is_lost(candidate)
            raise
    cell = None if is_scan or CELLS[job.cell].smooth else _with_the_slopes_of(found[0], job)
    return worst_error(found, _by_reference(job, exact_call, exact_incoming, cell))


def _look_for_a_race(*candidates: Candidate) -> None:
    """Raises unless one launch gives the bits of a launch for each step.

    Each repeat has new values, or memory that a block read too early would hold the right ones.
    """
    job = candidates[0].job
    job = job._replace(sizes=job.sizes._replace(steps=_RACE_STEPS))
    for seed in range(1, _RACE_REPEATS + 1):
        call, incoming = (_moved(each, job.device) for each in _draw(job, seed))
        try:
            one, steps = (
                _by_kernels(each._replace(job=job), Call(*call), incoming) for each in candidates
            )
            are_equal = all(map(torch.equal, one, steps))
        except Exception:
            _raise_if_the_device_is_lost(candidates[0])
            raise
        if not are_equal:
            raise KernelFailure(
                f"one launch differs from a launch a step on this machine, for {in_words(job)}"
            )


def _with_the_slopes_of(out: Tensor, job: Job) -> reference.Step:
    """Makes a ReLU cell with the reference's values, whose gradient passes where `out` > 0.

    A sum within a rounding error of zero may fall on either side, and both gradients are right.
    One on the wrong side by more than that shows in the values.
    """
    steps = iter(out.unbind(int(job.batch_first)))

    def cell(from_x: Tensor, from_h: Tensor, state: reference.State) -> reference.State:
        (h,), total = reference.STEPS[job.cell](from_x, from_h, state), from_x + from_h
        return [h.detach() + (total - total.detach()) * (next(steps) > 0)]

    return cell


def _draw(job: Job, seed: int = 0) -> tuple[Call, list[Any]]:
    """Draws a call on the CPU and its results' gradients, from a generator of its own."""
    generator = torch.Generator().manual_seed(seed)
    _, rows, inputs, hidden, gates = job.sizes
    positions, has_c = shapes.positions(job.sizes, job.batch_first), CELLS[job.cell].states == 2

    def draw(*shape: int, scale: float = 1.0, low: float = -1.0) -> Tensor:
        values = torch.empty(shape, device="cpu", dtype=torch.float32)
        return values.uniform_(low * scale, scale, generator=generator).to(job.dtype)

    def mask() -> Tensor:
        drawn = torch.rand(positions, generator=generator, device="cpu") < 0.15
        drawn.select(int(not job.batch_first), 0).zero_()  # one open row, so that no result is zero
        return drawn

    scale = 2 / (inputs + hidden) ** 0.5
    call = Call(
        job.cell, job.batch_first, draw(*positions, inputs), mask(), mask(),
        draw(rows, hidden), draw(rows, hidden) if has_c else None,
        draw(gates * hidden, inputs, scale=scale), draw(gates * hidden, hidden, scale=scale),
        *(draw(gates * hidden, scale=scale) if job.bias else None for _ in range(2)),
    )  # fmt: skip
    # Of one sign, or at H=1 a gradient might cancel to nothing, and have no relative error.
    grad_out, grad_h, grad_c = (draw(*s, hidden, low=0) for s in (positions, (rows,), (rows,)))
    return call, [grad_out, grad_h, grad_c if has_c else None]


def _moved(fields: Any, where: torch.dtype | torch.device | str) -> list[Any]:
    """Moves the tensors among the fields to a device, or casts all but the masks to a dtype."""

    def moves(field: object) -> bool:
        is_cast = isinstance(where, torch.dtype)
        return isinstance(field, Tensor) and (field.is_floating_point() or not is_cast)

    return [field.to(where) if moves(field) else field for field in fields]


def _by_reference(
    job: Job, call: Call | ScanCall, incoming: list[Any], cell: reference.Step | None = None
) -> list[Tensor]:
    leaves = [f for f in call if isinstance(f, Tensor) and f.is_floating_point()]
    with torch.set_grad_enabled(job.gradients):
        for leaf in leaves:
            leaf.requires_grad_()
        if isinstance(call, ScanCall):
            out, *state = scan_reference.unroll(call)
        else:
            out, state = reference.unroll(call, cell)
    results = [out, *state]
    if job.gradients:
        results += torch.autograd.grad(results, leaves, incoming[: len(results)])
    return [result.detach() for result in results]


def _by_kernels(candidate: Candidate, call: Call, incoming: list[Any]) -> list[Tensor]:
    plan = candidate.prepare()
    results, saved = plan.forward(call)
    call = call._replace(done=None, reset=None)
    found = list(results)
    if candidate.job.gradients:
        *grads, weights = plan.backward(call, saved, Results(*incoming), (True, True, True))
        assert weights is not None
        w_ih, w_hh, *biases = weights.split_with_sizes(candidate.job.sizes.weights)
        found += [*grads, w_ih.view_as(call.weight_ih), w_hh.view_as(call.weight_hh)]
        found += biases if candidate.job.bias else []
    return [tensor for tensor in found if tensor is not None]


def _raise_if_the_device_is_lost(candidate: Candidate) -> None:
    try:
        _wait_for(candidate.job.device)
    except RuntimeError as lost:
        other = "triton" if candidate.backend == "cuda" else "cuda"
        raise DeviceFault(
            f"fastrnn's route {candidate.name!r} crashed {candidate.job.device} while it was being "
            f"checked against the reference, for {in_words(candidate.job)}: "
            f"{str(lost).splitlines()[0]}. This process cannot use that device again. Restart it "
            f"with backend={other!r} or backend='reference' on the layer, and please report this "
            "with the output of `fastrnn check`"
        ) from lost


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
