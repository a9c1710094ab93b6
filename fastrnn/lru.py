"""`LRU`. Pickles name it by this module."""

import math

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from fastrnn._kernels.scan.reference import side_by_side
from fastrnn._layers.scan_layer import Masks, ScanLayer

__all__ = ["LRU"]

# The least and the greatest initial |lambda|, whose time constants are 33 and 200 steps. The phases
# cover the half circle, so that the units can tell an input of any such age from its neighbours.
_RING = 0.97, 0.995
_PHASES = 1e-3, math.pi  # a phase is learnt as its logarithm, so it cannot be zero


class LRU(ScanLayer):
    """A linear recurrent unit, whose state never crosses an episode boundary.

    A layer has H complex units, each of which turns and fades at a rate of its own::

        lambda = exp(-exp(nu) + i exp(theta))
        h = lambda * h + gamma * (B x)
        y = Re(C h) + D * x

    A GELU comes between layers. An input of another width than H first passes through the matrix
    `weight_in`. At first, lambda is uniform on the upper half of the ring from 0.97 to 0.995,
    gamma is `sqrt(1 - abs(lambda) ** 2)`, and D is 1.

    It is called as `layer(input, hx=None, done=None, reset=None)`, with the masks of `LSTM`. The
    output is `[T, B, H]`. The state is `[num_layers, B, 2 * H]`, with each unit's real and
    imaginary parts side by side. All parameters are real too. Layer k's have the suffix `_l{k}`:

    - `nu`, `theta`, `log_gamma` and `skip` (D) are `[H]`.
    - `weight_b` is `[2 * H, H]`, whose rows alternate between Re B and Im B.
    - `weight_c` is `[H, 2 * H]`, whose columns alternate between Re C and -Im C.

    It takes the arguments of `MinGRU`.

    Example:
        >>> import torch, fastrnn
        >>> layer = fastrnn.LRU(6, 32, num_layers=2)
        >>> out, h = layer(torch.randn(16, 4, 6), done=torch.rand(16, 4) < 0.1)
        >>> out.shape, h.shape
        (torch.Size([16, 4, 32]), torch.Size([2, 4, 64]))
    """

    _SCAN = "fixed_complex_scan"

    def _shapes(self, hidden: int) -> dict[str, tuple[int, ...]]:
        vectors = dict.fromkeys(("nu", "theta", "log_gamma", "skip"), (hidden,))
        return {**vectors, "weight_b": (2 * hidden, hidden), "weight_c": (hidden, 2 * hidden)}

    def _initialize(self, *weights: Tensor) -> None:
        nu, theta, log_gamma, skip, b, c = weights
        drawn = torch.empty(2, *nu.shape, device=nu.device, dtype=torch.float32)
        squares = drawn[0].uniform_(_RING[0] ** 2, _RING[1] ** 2)  # of |lambda|
        nu.copy_((-squares.log() / 2).log())
        theta.copy_(drawn[1].uniform_(*_PHASES).log())
        log_gamma.copy_((1 - squares).log() / 2)
        skip.fill_(1)
        b.normal_(std=(2 * self.hidden_size) ** -0.5)
        c.normal_(std=self.hidden_size**-0.5)

    def _layer(
        self, index: int, x: Tensor, h: Tensor, masks: Masks, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        nu, theta, log_gamma, skip, b, c = weights
        wide = torch.promote_types(nu.dtype, torch.float32)  # 16 bits would round 0.999 to 1
        radius, phase = (-nu.to(wide).exp()).exp(), theta.to(wide).exp()
        decay = side_by_side(radius * phase.cos(), radius * phase.sin())
        gamma = log_gamma.exp()
        gamma = side_by_side(gamma, gamma)
        x = gelu(x) if index else x
        if x.shape[int(self.batch_first)] == 1:  # one step's B x has fewer numbers to scale than B
            drive = (sums := linear(x, b)) * gamma.to(sums.dtype)
        else:
            drive = linear(x, gamma.unsqueeze(1) * b)
        states, h = self._scan(self._SCAN, decay, drive, h, masks)
        return torch.addcmul(linear(states, c), skip, x), h
