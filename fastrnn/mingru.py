"""`MinGRU`. Pickles name it by this module."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastrnn._layers.scan_layer import Masks, ScanLayer

__all__ = ["MinGRU"]

# On the CPU, one kernel makes the matrix product too, while the weights fit a core's cache.
_WHOLE_LAYER, _WHOLE_UP_TO = "mingru_layer", 256


class MinGRU(ScanLayer):
    """A minimal GRU with a highway gate, whose state never crosses an episode boundary.

    Its gates read only the input, so a layer is one matrix product and one fused scan::

        u, z, p = W x
        g = u + 0.5 where u >= 0, and sigmoid(u) elsewhere
        h = (1 - sigmoid(z)) h + sigmoid(z) g
        y = sigmoid(p) h + (1 - sigmoid(p)) x

    Layer k's W is `weight_l{k}`, of `[3 * H, H]`, drawn uniformly within `1 / sqrt(H)` of zero. An
    input of another width than H first passes through the matrix `weight_in`. There is no bias.

    It is called as `layer(input, hx=None, done=None, reset=None)`, with the masks of `LSTM`. The
    output is `[T, B, H]`, and the state `[num_layers, B, H]`.

    Args:
        input_size: the input's features.
        hidden_size: H, the features of the output and of each layer's state.
        num_layers: the depth of the stack. A gate sees the past only through the layers below it.
        batch_first: whether the input, the masks and the output are `[B, T, ...]`.
        device: the parameters' device.
        dtype: the parameters' dtype.
        backend: `"auto"`, or the name of the one backend that may serve its calls.

    Example:
        >>> import torch, fastrnn
        >>> layer = fastrnn.MinGRU(6, 32, num_layers=2)
        >>> out, h = layer(torch.randn(16, 4, 6), done=torch.rand(16, 4) < 0.1)
        >>> out.shape, h.shape
        (torch.Size([16, 4, 32]), torch.Size([2, 4, 32]))
    """

    _SCAN = "mingru"

    def _shapes(self, hidden: int) -> dict[str, tuple[int, ...]]:
        return {"weight": (3 * hidden, hidden)}

    def _initialize(self, *weights: Tensor) -> None:
        bound = self.hidden_size**-0.5
        weights[0].uniform_(-bound, bound)

    def _layer(
        self, index: int, x: Tensor, h: Tensor, masks: Masks, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        kind = self._kind(x.shape[int(self.batch_first)], x.device, x.dtype)
        if kind == _WHOLE_LAYER:
            return self._scan(kind, weights[0], x, h, masks)
        sums = linear(x, weights[0])
        return self._scan(kind, sums, x.to(sums.dtype), h, masks)  # autocast may narrow the sums

    def _kind(self, steps: int, device: torch.device, dtype: torch.dtype) -> str:
        on_cpu = device.type == "cpu" and self.backend.startswith(("auto", "cpu"))
        in_float32 = dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        repays_packing = steps > 1 and self.hidden_size <= _WHOLE_UP_TO
        return _WHOLE_LAYER if on_cpu and in_float32 and repays_packing else self._SCAN
