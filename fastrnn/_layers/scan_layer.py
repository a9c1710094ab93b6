"""`ScanLayer`, the base of `MinGRU` and `LRU`: their arguments, input projection and stacking."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fastrnn._kernels.scan.contract import SCANS, ScanCall
from fastrnn._layers.base import Layer
from fastrnn._ops import choice, scan

Masks = tuple[Tensor | None, Tensor | None]  # done and reset


class ScanLayer(Layer):
    """A stack of layers whose state follows a scan.

    A subclass names its scan in `_SCAN`, and writes `_shapes`, `_initialize` and `_layer`.
    """

    _SCAN: str
    bidirectional = False
    weight_in: Tensor | None

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        batch_first: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        choice.check_name(backend)
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"expected dtype to be real and floating, found {dtype}")
        self.input_size = _positive("input_size", input_size)
        self.hidden_size = _positive("hidden_size", hidden_size)
        self.state_layers = self.num_layers = _positive("num_layers", num_layers)
        self.state_sizes = [self.hidden_size * (2 if SCANS[self._SCAN].complex else 1)]
        self.batch_first, self.backend = batch_first, backend

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        projects = input_size != hidden_size
        self.register_parameter(
            "weight_in", parameter(hidden_size, input_size) if projects else None
        )
        shapes = self._shapes(self.hidden_size)
        self._names = [[f"{name}_l{index}" for name in shapes] for index in range(num_layers)]
        for names in self._names:
            for name, shape in zip(names, shapes.values(), strict=True):
                self.register_parameter(name, parameter(*shape))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the initial values of all parameters again."""
        with torch.no_grad():
            if self.weight_in is not None:  # of a variance that keeps the input's scale
                bound = (3 / self.input_size) ** 0.5
                self.weight_in.uniform_(-bound, bound)
            for names in self._names:
                self._initialize(*(getattr(self, name) for name in names))

    def extra_repr(self) -> str:
        defaults = {"num_layers": 1, "batch_first": False, "backend": "auto"}
        changed = [f"{k}={v!r}" for k in defaults if (v := getattr(self, k)) != defaults[k]]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])

    def _shapes(self, hidden: int) -> dict[str, tuple[int, ...]]:
        """Lists one layer's parameters, in the order in which the next two methods take them."""
        raise NotImplementedError

    def _initialize(self, *weights: Tensor) -> None:
        raise NotImplementedError

    def _layer(self, index: int, x: Tensor, h: Tensor, masks: Masks, *weights: Any) -> Any:
        """Runs one layer on `x` of width H. Returns its output and its final state."""
        raise NotImplementedError

    def _kind(self, steps: int, device: torch.device, dtype: torch.dtype) -> str:
        """Names the scan that serves such an input."""
        return self._SCAN

    def _scan(
        self, kind: str, a: Tensor, b: Tensor, h: Tensor, masks: Masks
    ) -> tuple[Tensor, Tensor]:
        return scan.run(self.backend, ScanCall(kind, self.batch_first, a, b, h, *masks))

    def _unroll(
        self, x: Tensor, state: list[Tensor], done: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        if x.shape[2] != self.input_size:
            raise ValueError(f"expected an input of {self.input_size} features, found {x.shape[2]}")
        dtype = getattr(self, self._names[0][0]).dtype
        if x.dtype != dtype and not torch.is_autocast_enabled(x.device.type):
            raise ValueError(f"expected an input in {dtype}, as the weights, found {x.dtype}")
        if (weight_in := self.weight_in) is not None:
            x = linear(x, weight_in)
        finals = []
        for index, h in enumerate(state[0].unbind()):
            weights = [getattr(self, name) for name in self._names[index]]
            x, h = self._layer(index, x, h, (done, reset), *weights)
            finals.append(h)
        return x, [torch.stack(finals)]

    def _serving(self, steps: int, rows: int) -> str:
        weight = next(self.parameters())
        return scan.serving(self.backend, self._SCAN, weight.device, weight.dtype)


def _positive(name: str, size: Any) -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"expected {name} to be an integer, found {size!r}")
    if size < 1:
        raise ValueError(f"expected {name} of at least 1, found {size}")
    return operator.index(size)
