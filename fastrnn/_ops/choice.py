"""Loads the backends, and picks one and its route for a job. Nothing is timed, so runs repeat."""

import functools
import importlib
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch

from fastrnn import _extension
from fastrnn._kernels import gpu
from fastrnn._kernels.contract import Backend, Call, Job, KernelFailure, Launcher
from fastrnn._kernels.scan.contract import SCANS
from fastrnn._ops import preferences, shapes, verify
from fastrnn._ops.launch import Candidate, Plan
from fastrnn._ops.scan_launch import ScanPlan

WITH_KERNELS = ("cuda", "triton", "cpu")
NAMES = ("auto", *WITH_KERNELS, "reference")
# What "auto" tries, in order, before torch's own layer. "cuda" comes before "triton" for every
# shape: it keeps weights on chip up to H=128 on any card, and launches its steps without Python.
_PREFERRED = {"cuda": ("cuda", "triton"), "cpu": ("cpu",)}
_MOST_CHOICES = 1024  # to remember, since T and B may vary without end
_UNCHECKED = (
    "it cannot be checked against the reference during graph capture, so make the same call once "
    "before graph capture"
)


class Choice(NamedTuple):
    candidate: Candidate
    plan: Plan


_choices: dict[tuple[str, Job], Choice | None] = {}
# Why a route must not be used, or None if it agrees with the reference. By its name and check job.
_check_results: dict[tuple[str, Job], str | None] = {}
_checking = threading.Lock()
_warned: set[object] = set()


def check_name(name: str) -> None:
    """Refuses an unknown backend. One with kernels may add a route, as in "cuda/row"."""
    if name not in NAMES and str(name).partition("/")[0] not in WITH_KERNELS:
        raise ValueError(f"expected backend to be one of {NAMES}, found {name!r}")


@functools.cache
def load(name: str) -> Backend | str:
    """Imports a backend with kernels, or says why this installation lacks it."""
    if name != "triton" and (reason := _extension.why_stale()):
        return reason
    try:
        return cast(Backend, importlib.import_module(f"fastrnn._kernels.{name}"))
    except ImportError as error:
        if name == "triton":
            return f"Triton did not load ({error}); it comes with torch's CUDA builds for Linux"
        if sys.platform == "win32":
            return (
                f"the C++ extension did not load ({error}); install fastrnn again with pip's "
                "--verbose --force-reinstall --no-deps --no-cache-dir, which shows why"
            )
        return (
            f"the C++ extension did not load ({error}); install g++ or clang++, and Python's "
            "headers (python3-dev on Ubuntu), then install fastrnn again with pip's "
            "--force-reinstall --no-deps --no-cache-dir"
        )


def loaded(name: str) -> Backend:
    """Returns a backend that is known to load, by its name or by one of its routes'."""
    return cast(Backend, load(name.partition("/")[0]))


def refusal(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Says why a backend with kernels cannot serve such tensors, or returns None if it can."""
    # First, since no advice about the installation would help such a card.
    if name != "cpu" and device.type == "cuda" and (reason := gpu.device_refusal(device)):
        return reason
    backend = load(name)
    return backend if isinstance(backend, str) else backend.refusal(device, dtype)


def refused(name: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"backend {name!r} cannot serve this call: {reason}. backend='auto' picks one that can"
    )


def candidates(job: Job, *names: str) -> Iterator[Candidate]:
    """Yields each route that can serve a job, whether or not it agrees with the reference.

    `names` limits them to some backends, or to routes such as "cuda/row".
    """
    for name in names or WITH_KERNELS:
        backend, _, only = name.partition("/")
        if not refusal(backend, job.device, job.dtype):
            offered = _offered(backend, job)
            yield from (each for each in offered if only in ("", each.route.name))


def backends_for(device: torch.device) -> tuple[str, ...]:
    """Returns the backends that "auto" tries on a device, in order."""
    return _PREFERRED.get(device.type, ())


def choose(name: str, job: Job, call: Call | None = None) -> Choice | None:
    """Returns the route and plan for a job, or None for plain torch. A named backend may raise.

    `call` is checked before any kernel is compiled for it.
    """
    try:
        return _choices[name, job]
    except KeyError:
        pass
    check_name(name)
    if call is not None:
        shapes.measure(call)
    choice = None if name == "reference" else _choose(name, job)
    if not gpu.is_capturing(job.device):  # where no route can be checked
        if len(_choices) >= _MOST_CHOICES:
            forget()
        _choices[name, job] = choice
    return choice


def forget() -> None:
    """Makes every job choose and prepare its route again. The results of checks stay."""
    _choices.clear()


def disable(candidate: Candidate, failure: KernelFailure) -> bool:
    """Keeps later calls from a route that has failed, unless it is not the route's own fault."""
    small = candidate.route.check_job(candidate.job)
    if small is None or gpu.is_capturing(small.device):  # in a broken capture, any launch fails
        return False
    _check_results[candidate.name, small] = str(failure)
    forget()
    return True


def _offered(backend: str, job: Job) -> list[Candidate]:
    """Lists a backend's routes for a job. Its scans are in a module of their own."""
    if job.cell in SCANS:
        scans = importlib.import_module(f"fastrnn._kernels.scan.{backend}")
        return [Candidate(backend, route, job, ScanPlan) for route in scans.routes_for(job)]
    kernels = loaded(backend)

    def plan(job: Job, launcher: Launcher | None) -> Plan:
        return Plan(job, kernels.saved_layout(job), launcher)

    return [Candidate(backend, route, job, plan) for route in kernels.routes_for(job)]


def _choose(name: str, job: Job) -> Choice | None:
    named, choice = name != "auto", None
    passed_over: dict[object, str] = {}
    for candidate in _in_order(name, job):
        reason = _check_result(candidate)
        if reason is None or (named and reason == _UNCHECKED):
            try:
                choice = Choice(candidate, _prepare(candidate, job))
                break
            except KernelFailure as failure:
                reason = str(failure)
        small = candidate.route.check_job(candidate.job)
        key = job if reason == _UNCHECKED else (candidate.name, small)
        passed_over.setdefault(key, f"route {candidate.name!r}: {reason}")

    if named and choice is None:
        raise refused(name, "; ".join(passed_over.values()) or "it has no such route")
    instead = f". It takes route {choice.candidate.name!r} instead" if choice else ""
    for each, message in passed_over.items():
        _warn_once(each, f"fastrnn is passing over its {message}{instead}")
    if choice is not None and job.gradients:
        # A warm-up often keeps the gradients that the captured call then goes without.
        for candidate in _in_order(name, job._replace(gradients=False)):
            if _check_result(candidate) is None:
                break
    return choice


def _in_order(name: str, job: Job) -> Iterator[Candidate]:
    """Yields the routes to try, and imports a backend only once those before it have failed.

    A job with no rows is offered the routes for one row, and launches none of them.
    """
    job = job._replace(sizes=job.sizes._replace(rows=max(job.sizes.rows, 1)))
    names = backends_for(job.device) if name == "auto" else (name,)
    if name == "auto" and (saved := preferences.load(job.device).get(preferences.key(job))):
        yield from (each for each in candidates(job, *names) if each.name == saved)
    for each in names:
        backend = each.partition("/")[0]
        reason = refusal(backend, job.device, job.dtype)
        if reason is None:
            shapes.check_limits(job.sizes)
            yield from candidates(job, each)
        elif name != "auto":
            raise refused(name, reason)
        elif reason == refusal(backend, job.device, torch.float32):  # the machine's fault
            _warn_once(reason, f"fastrnn is taking a slower path: {reason}")


def _prepare(candidate: Candidate, job: Job) -> Any:
    if job.sizes.rows:
        return candidate.prepare()
    return candidate.plan(candidate.job._replace(sizes=job.sizes), None)


def _check_result(candidate: Candidate) -> str | None:
    """Says why a route must not serve its job, or returns None if it may."""
    small = candidate.route.check_job(candidate.job)
    if small is None:
        return None
    key = candidate.name, small
    if key not in _check_results:
        if gpu.is_capturing(small.device):
            return _UNCHECKED
        with _checking:
            if key not in _check_results:
                _check_results[key] = verify.fault(candidate._replace(job=small))
    return _check_results[key]


def _warn_once(key: object, message: str) -> None:
    if key not in _warned:
        _warned.add(key)
        warnings.warn(message, stacklevel=2)
