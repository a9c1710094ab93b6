"""`fastrnn check`: each backend against the reference, on this machine."""

import itertools
from collections.abc import Iterator

import torch

import fastrnn
from fastrnn._backends import choice, registry, verify
from fastrnn._backends.contract import GATES, Job, KernelFailure, Sizes

_STEPS, _ROWS, _INPUTS = 6, 40, 24
# In a GPU's default precision, a size for each way that the time loop is launched.
_HIDDEN, _HIDDEN_IN_TF32 = (100,), (64, 100, 200, 320)


def run() -> int:
    print(f"fastrnn {fastrnn.__version__}, torch {torch.__version__}")
    failed = False
    for backend in registry.NAMES[1:]:
        for passed, line in _report(backend):
            print(f"{backend:<10} {line}", flush=True)
            failed |= not passed
    return int(failed)


def _report(backend: str) -> Iterator[tuple[bool, str]]:
    device = torch.device("cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu")
    if backend != "reference" and (reason := registry.refusal(backend, device, torch.float32)):
        yield True, f"unavailable: {reason}"
        return
    every_precision = device.type == "cuda" and backend != "reference"
    for precision in verify.TOLERANCES if every_precision else ["float32"]:
        where, limit = f"{precision} on {device}", verify.TOLERANCES[precision]
        try:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=precision == "tf32"):
                error = _worst_error(backend, device, precision)
        except KernelFailure as failure:
            yield False, f"FAILED: {where}: {failure}"
            continue
        verdict = "ok" if error <= limit else "MISMATCH"
        yield verdict == "ok", f"{verdict}: {where}, error {error:.1e} (limit {limit:.1e})"


def _worst_error(backend: str, device: torch.device, precision: str) -> float:
    dtype = getattr(torch, precision, torch.float32)
    errors = []
    for cell, hidden in itertools.product(
        GATES, _HIDDEN_IN_TF32 if precision == "tf32" else _HIDDEN
    ):
        sizes = Sizes(_STEPS, _ROWS, _INPUTS, hidden, GATES[cell])
        job = Job(cell, False, sizes, device, dtype, precision, gradients=True, bias=True)
        if backend == "reference":
            errors.append(verify.error_of_the_reference(job))
        else:
            errors += map(verify.error, choice.candidates(job, backend))
    return float(torch.tensor(errors).max())  # keeps a NaN
