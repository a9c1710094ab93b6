"""Flags that are set on the device, and that the host sees without waiting for it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Flags:
    @torch.inference_mode(False)
    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.shape = shape
        self._array = np.zeros(shape, dtype=bool)
        self._on_host = torch.from_numpy(self._array)
        if device.type == "cuda":  # or a copy to it would wait
            self._on_host = self._on_host.pin_memory()
            self._array = self._on_host.numpy()
        self._on_device = self._on_host.to(device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Flags, (self.shape, self._on_device.device)  # a copy of the array would be no view

    def set(self, where: Tensor) -> None:
        """They stay set. A graph may capture this."""
        self._on_device.logical_or_(where)

    def peek(self) -> Any:
        """As a NumPy array. On a GPU it lags: it shows the last copy that has arrived."""
        if self._on_host is not self._on_device:
            self._on_host.copy_(self._on_device, non_blocking=True)
        return self._array
