"""`fastrnn check`: each backend against the reference, on this machine."""

import itertools
from collections.abc import Iterator

import torch

import fastrnn
from fastrnn._backends import registry, trial
from fastrnn._backends.contract import GATES, KernelFailure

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
    if reason := registry.refusal(backend, device, torch.float32):
        yield True, f"unavailable: {reason}"
        return
    every_precision = device.type == "cuda" and backend != "reference"
    for precision in trial.TOLERANCES if every_precision else ["float32"]:
        where, limit = f"{precision} on {device}", trial.TOLERANCES[precision]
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
    trials = [
        trial.Trial(device, dtype, cell, _STEPS, _ROWS, _INPUTS, hidden, bias=True, gradients=True)
        for cell, hidden in itertools.product(
            GATES, _HIDDEN_IN_TF32 if precision == "tf32" else _HIDDEN
        )
    ]
    return float(torch.tensor([trial.error(backend, each) for each in trials]).max())  # keeps a NaN
