"""`fastrnn check`: each backend against the reference, on this machine."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

import fastrnn
from fastrnn._backends import registry

# Relative to the reference in float64. Below float32, eight times an operand's rounding step.
_TOLERANCES = {"float32": 1e-4, "tf32": 2**-8, "float16": 2**-8, "bfloat16": 2**-5}
_STEPS, _ROWS, _INPUTS = 6, 40, 24
# On a GPU, a size for each way that the time loop is launched.
_HIDDEN = {"cpu": (24,), "cuda": (64, 128, 320)}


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
    for precision, tolerance in _TOLERANCES.items():
        dtype = getattr(torch, precision, torch.float32)
        below_float32_matters = backend != "reference" and (
            precision != "tf32" or device.type == "cuda"
        )
        if precision != "float32" and (
            not below_float32_matters or registry.refusal(backend, device, dtype)
        ):
            continue
        where = f"{precision} on {device}"
        try:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=precision == "tf32"):
                error = _worst_error(backend, device, dtype)
        except Exception as failure:  # a compiler's or a driver's; the other backends still count
            yield False, f"FAILED: {where}: {type(failure).__name__}: {failure}"
            continue
        passed = error <= tolerance
        yield (
            passed,
            f"{'ok' if passed else 'MISMATCH'}: {where}, error {error:.1e} (limit {tolerance:.1e})",
        )


def _worst_error(backend: str, device: torch.device, dtype: torch.dtype) -> float:
    torch.manual_seed(0)
    errors = []
    for module in (fastrnn.LSTM, fastrnn.GRU):
        for hidden in _HIDDEN[device.type]:
            layer = module(_INPUTS, hidden, backend=backend, device=device, dtype=dtype)
            exact = copy.deepcopy(layer).to("cpu", torch.float64)
            exact.backend = "reference"
            x, done = torch.randn(_STEPS, _ROWS, _INPUTS).to(dtype), torch.rand(_STEPS, _ROWS) < 0.2
            for found, expected in zip(_solve(layer, x, done), _solve(exact, x, done), strict=True):
                errors.append((found - expected).norm() / expected.norm())
    return float(torch.stack(errors).max())  # unlike Python's max, it keeps a NaN


def _solve(layer: torch.nn.Module, x: Tensor, done: Tensor) -> list[Tensor]:
    """The output, the final state and every gradient."""
    weights = list(layer.parameters())
    x = x.to(weights[0]).requires_grad_()
    out, state = layer(x, done=done.to(x.device))
    results = [out, *(state if isinstance(state, tuple) else (state,))]
    loss = torch.stack([result.float().square().sum() for result in results]).sum()
    grads = torch.autograd.grad(loss, [x, *weights])
    return [tensor.detach().to("cpu", torch.float64) for tensor in (*results, *grads)]
