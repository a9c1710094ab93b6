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
        if device.type == "cuda":  # a copy to memory that is not pinned would wait
            self._on_host = self._on_host.pin_memory()
            self._array = self._on_host.numpy()
        self._on_device = self._on_host.to(device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Flags, (self.shape, self._on_device.device)  # a copied array would not share memory

    def set(self, where: Tensor) -> None:
        """Sets the flags where `where` is true, for good. A graph may capture this call."""
        self._on_device.logical_or_(where)

    def peek(self) -> Any:
        """Returns the flags as a NumPy array. On a GPU they lag, as the copy is not awaited."""
        if self._on_host is not self._on_device:
            self._on_host.copy_(self._on_device, non_blocking=True)
        return self._array
