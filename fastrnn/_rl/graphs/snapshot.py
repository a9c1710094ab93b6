"""Saves tensors so that a call can be undone. The copies are on the host, to spare the device."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Snapshot:
    """Holds the device's random state, and each tensor's values from when it was added."""

    def __init__(self, device: torch.device, tensors: Iterable[Tensor] = ()) -> None:
        self._device, self._random_state = device, torch.cuda.get_rng_state(device)
        self._kept: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in self._kept:
            self._kept[key] = tensor.detach(), to_host(tensor)

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._kept.values()]

    def values(self) -> list[Tensor]:
        return [values for _, values in self._kept.values()]

    def restore(self) -> None:
        torch.cuda.set_rng_state(self._random_state, self._device)
        with torch.inference_mode():  # where any tensor may be written
            for tensor, values in reversed(self._kept.values()):  # two views may overlap
                tensor.copy_(values)


def to_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
