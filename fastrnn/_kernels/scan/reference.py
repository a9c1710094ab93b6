"""The specification of the scans, in plain torch and in real numbers."""

import torch
from torch import Tensor

from fastrnn._kernels.reference import Outputs, State, loop
from fastrnn._kernels.scan.contract import SCANS, ScanCall


def unroll(call: ScanCall) -> tuple[Tensor, Tensor]:
    """Returns the output and the final state. It computes in the state's dtype."""
    kind, a, x = SCANS[call.kind], call.a.to(call.h.dtype), call.b.to(call.h.dtype)
    b, times = x, complex_product if kind.complex else torch.mul
    if kind.gated:
        u, z, p = (x @ a.T if kind.projects else a).chunk(3, dim=-1)
        a, b = 1 - z.sigmoid(), z.sigmoid() * torch.where(u >= 0, u + 0.5, u.sigmoid())

    def step(a_and_b: Tensor, state: State) -> Outputs:
        h = times(a_and_b[:, 0], state[0]) + a_and_b[:, 1]
        return h, [h]

    both = torch.stack([a.expand_as(b), b], dim=2)
    out, (final,) = loop(step, both, [call.h], call.done, call.reset, call.batch_first)
    if kind.gated:
        out = p.sigmoid() * out + (1 - p.sigmoid()) * x
    return out.to(call.b.dtype), final


def complex_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies rows of complex numbers, each a real part and then an imaginary part."""
    (a_real, a_imag), (b_real, b_imag) = (a[:, 0::2], a[:, 1::2]), (b[:, 0::2], b[:, 1::2])
    return side_by_side(a_real * b_real - a_imag * b_imag, a_real * b_imag + a_imag * b_real)


def side_by_side(real: Tensor, imag: Tensor) -> Tensor:
    """Interleaves two tensors of `[..., H]` into one of `[..., 2 * H]`."""
    return torch.stack([real, imag], dim=-1).flatten(-2)
