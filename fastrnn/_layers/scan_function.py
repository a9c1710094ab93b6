"""Defines `functional.scan`, which checks its arguments and passes complex ones on as reals."""

import torch
from torch import Tensor

from fastrnn._kernels.contract import HALVES
from fastrnn._kernels.scan.contract import ScanCall
from fastrnn._layers.arguments import as_mask, check_tensor
from fastrnn._ops.scan import run


def scan(
    a: Tensor,
    b: Tensor,
    h0: Tensor | None = None,
    done: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Computes every `h[t] = a[t] * h[t - 1] + b[t]`, and never crosses an episode boundary.

    `a`, `b` and `h0` are all real or all complex. They may mix 16 and 32 bits, and the state is
    carried in 32 bits even if all have 16. In 64 bits, a loop in plain torch serves the call.
    Backward reads the output, so change that only out of place.

    Args:
        a: `[T, B, H]`, or `[H]` for the same factors at every step and in every row.
        b: `[T, B, H]`.
        h0: `[B, H]`, the state before the first step, or None for zeros.
        done: `[T, B]` or `[T, B, 1]`; non-zero where an episode ended with that step.
        reset: likewise; non-zero where that step starts an episode.
        backend: `"auto"`, or the name of the one backend that may serve the call.

    Returns:
        Every h, as `[T, B, H]` in the dtype of `b`, and the final state, as `[B, H]` in the dtype
        of `h0`. The final state is zero where `done[T - 1]` is set.

    Example:
        >>> import torch, fastrnn
        >>> done = torch.tensor([[False], [True], [False]])
        >>> h, final = fastrnn.functional.scan(torch.tensor([0.5]), torch.ones(3, 1, 1), done=done)
        >>> h.flatten().tolist()
        [1.0, 1.5, 1.0]
    """
    check_tensor("b", b)
    if b.dim() != 3 or b.shape[0] == 0 or b.shape[2] == 0:
        raise ValueError(
            f"expected b of shape [T, B, H], with T and H of at least 1, found {list(b.shape)}"
        )
    if not (b.is_floating_point() or b.is_complex()):
        raise ValueError(f"expected b to be floating or complex, found {b.dtype}")
    h0 = b.new_zeros(b.shape[1:]) if h0 is None else h0
    _check_against("a", a, b, b.shape, b.shape[2:])
    _check_against("h0", h0, b, b.shape[1:])
    done = None if done is None else as_mask("done", done, b, False)
    reset = None if reset is None else as_mask("reset", reset, b, False)

    is_complex, is_fixed = b.is_complex(), a.dim() == 1
    kind = ("fixed_" if is_fixed else "") + ("complex_scan" if is_complex else "scan")
    if is_complex:
        a, b, h0 = (torch.view_as_real(x.resolve_conj()).flatten(-2) for x in (a, b, h0))
    a, b, h0 = (x.resolve_neg() for x in (a, b, h0))  # `z.conj().imag` is negated only by a flag
    dtype = b.dtype
    if is_fixed:
        a = a.float() if a.dtype in HALVES else a
    elif a.dtype != dtype:
        a, b = a.float(), b.float()
    out, final = run(backend, ScanCall(kind, False, a, b, h0, done, reset))
    return (
        (_as_complex(out.to(dtype)), _as_complex(final)) if is_complex else (out.to(dtype), final)
    )


def _check_against(name: str, x: Tensor, b: Tensor, *shapes: torch.Size) -> None:
    check_tensor(name, x)
    if not any(x.dim() == len(shape) and x.shape == shape for shape in shapes):
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"expected {name} of shape {expected}, found {list(x.shape)}")
    if x.dtype != b.dtype and not any(x.dtype in group and b.dtype in group for group in _MIXABLE):
        raise ValueError(f"expected {name} in {b.dtype}, to go with b, found {x.dtype}")
    if x.device != b.device:
        raise ValueError(f"expected {name} on the device of b, {b.device}, found it on {x.device}")


def _as_complex(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.unflatten(-1, (x.shape[-1] // 2, 2)))


_MIXABLE = (torch.float32, *HALVES), (torch.complex64, torch.complex32)
