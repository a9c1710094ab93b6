"""Packs flat observations into rows of bytes, in which pixels keep their own dtype."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrnn.skrl._models import parts


class Packing:
    """Converts float32 `[rows, F]` to uint8 `[rows, bytes]` and back, without loss.

    One table then holds both an image and the numbers beside it, such as the previous action.
    """

    def __init__(self, space: Any) -> None:
        self._widths: list[int] = []  # of each run of columns that share a dtype
        self._dtypes: list[torch.dtype] = []
        for part, where in parts.columns(space):
            narrow = isinstance(part, parts.Pixels) and part.dtype.itemsize < 4
            dtype = torch.from_numpy(np.empty(0, part.dtype)).dtype if narrow else torch.float32
            if dtype not in self._dtypes[-1:]:
                self._dtypes.append(dtype)
                self._widths.append(0)
            self._widths[-1] += where.stop - where.start
        self._bytes = [w * d.itemsize for w, d in zip(self._widths, self._dtypes, strict=True)]
        self.row_bytes = sum(self._bytes)
        self.saves_memory = any(dtype != torch.float32 for dtype in self._dtypes)

    def pack(self, rows: Tensor) -> Tensor:
        runs = zip(rows.split(self._widths, 1), self._dtypes, strict=True)
        return torch.cat([x.to(dtype).view(torch.uint8) for x, dtype in runs], 1)

    def unpack(self, packed: Tensor) -> Tensor:
        rows = packed.new_empty(len(packed), sum(self._widths), dtype=torch.float32)
        pieces = rows.split(self._widths, 1), packed.split(self._bytes, 1), self._dtypes
        for target, source, dtype in zip(*pieces, strict=True):
            if dtype.itemsize > 1:  # a view needs each number to be aligned
                source = source.clone(memory_format=torch.contiguous_format)
            target.copy_(source.view(dtype))
        return rows
