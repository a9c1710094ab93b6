"""The rules that both GPU backends follow: their cards, precisions and saved arrays."""

import functools
import threading
from collections.abc import Iterable
from typing import Any

import torch

from fastrnn import _torch_private
from fastrnn._cells import CELLS
from fastrnn._kernels.contract import Job, Layout

_threads = threading.local()


@functools.cache
def device_refusal(device: torch.device, oldest: tuple[int, int] = (7, 5)) -> str | None:
    """Says why a device is no NVIDIA GPU of at least that compute capability, or returns None."""
    if device.type != "cuda":
        return f"expected tensors on a GPU, found them on {device}"
    if torch.version.hip:
        return "expected an NVIDIA GPU, found ROCm"
    if (capability := torch.cuda.get_device_capability(device)) < oldest:
        return "expected a GPU of sm_{}{} or later, found sm_{}{}".format(*oldest, *capability)
    return None


def precision(device: torch.device, dtype: torch.dtype) -> str:
    """Names the precision of the products: the dtype, or "tf32"."""
    if dtype == torch.float32 and allows_tf32(device):
        return "tf32"
    return str(dtype).removeprefix("torch.")


def allows_tf32(device: torch.device) -> bool:
    """Follows the flag that `nn.LSTM` follows, read where cuDNN's caller reads it.

    From torch 2.9 `torch.backends.cudnn` will not do: a submodule may come to hide its `rnn`, and
    its `allow_tf32` raises once the flags for convolutions and for RNNs differ.
    """
    if device.type != "cuda":
        return False
    if _torch_private.fp32_precision is None:
        return bool(torch.backends.cudnn.allow_tf32)
    return bool(_torch_private.fp32_precision("cuda", "rnn") == "tf32")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def ensure_context(x: torch.Tensor) -> None:
    """Gives this thread the context of x's GPU. Autograd's has none until torch launches there.

    Without one, Triton 3.1 cannot launch, and torch warns as it hands out cuBLAS's handle.
    """
    known = vars(_threads)
    if x.is_cuda and str(x.device) not in known:
        x.new_zeros(1)  # unlike a query of the stream, a graph capture allows it
        known[str(x.device)] = True


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def aligned(fields: Iterable[Any]) -> list[Any]:
    """Replaces each tensor that does not begin at a multiple of 16 bytes with a copy."""
    found = list(fields)
    for index, field in enumerate(found):
        if isinstance(field, torch.Tensor) and field.data_ptr() % 16:
            found[index] = field.clone()
    return found


def saved_layout(job: Job, weights: Layout, h_width: int | None = None) -> Layout:
    """Lays out the cell's slots, each step's entering state, any weights, and the boundaries."""
    steps, rows, _, hidden, _ = job.sizes
    cell = CELLS[job.cell]
    layout: Layout = [
        ((steps * rows, cell.slots * hidden), torch.float32),
        ((steps * rows, h_width or hidden), job.dtype),
    ]
    if cell.states == 2:
        layout.append(((steps * rows, hidden), torch.float32))
    return [*layout, *weights, ((steps + 1, rows), torch.bool)]
