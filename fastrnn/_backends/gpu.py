"""What the two GPU backends share: the cards and precisions they serve, and what they save."""

import functools

import torch
from torch import Tensor

from fastrnn._backends.boundaries import closed_boundaries
from fastrnn._backends.contract import Call, Job, Layout, Sizes

_PRECISIONS = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_precision_of = getattr(torch._C, "_get_fp32_precision_getter", None)  # since torch 2.9


@functools.cache
def device_refusal(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"expected tensors on a GPU, found them on {device}"
    if torch.version.hip:
        return "expected an NVIDIA GPU, found ROCm"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "expected a GPU of sm_80 or later, found sm_{}{}".format(*capability)
    return None


def dtype_refusal(dtype: torch.dtype) -> str | None:
    if dtype in _PRECISIONS:
        return None
    return f"expected torch.float32, torch.float16 or torch.bfloat16, found {dtype}"


def precision(device: torch.device, dtype: torch.dtype) -> str:
    """The name of the dtype, or "tf32"."""
    if dtype == torch.float32 and allows_tf32(device):
        return "tf32"
    return _PRECISIONS.get(dtype) or str(dtype).removeprefix("torch.")


def allows_tf32(device: torch.device) -> bool:
    """Follows the flag that `nn.LSTM` follows, read where cuDNN's caller reads it.

    `torch.backends.cudnn` will not do: in torch 2.9 and 2.10 a submodule comes to hide its `rnn`,
    and its `allow_tf32` raises once the flags for convolutions and for RNNs differ.
    """
    if device.type != "cuda":
        return False
    if _precision_of is None:
        return torch._C._get_cudnn_allow_tf32()
    return bool(_precision_of("cuda", "rnn") == "tf32")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def saved_layout(job: Job) -> Layout:
    """The cell's slots, then the states that entered each step."""
    positions, hidden = job.sizes.steps * job.sizes.rows, job.sizes.hidden
    layout: Layout = [
        ((positions, 4 * hidden), torch.float32),
        ((positions, hidden), job.dtype),
        ((positions, hidden), torch.float32),
    ]
    return layout if job.cell == "lstm" else layout[:2]


def new_slots(call: Call, sizes: Sizes) -> Tensor:
    """For the input's products, in a call that saves nothing."""
    return call.x.new_empty((sizes.steps * sizes.rows, 4 * sizes.hidden), dtype=torch.float32)


def closed(call: Call) -> Tensor | None:
    """The masks as one bool `[T + 1, B]`."""
    mask = closed_boundaries(call.done, call.reset, call.batch_first)
    return None if mask is None else mask.contiguous()


def new_gate_gradients(call: Call, sizes: Sizes) -> tuple[Tensor, Tensor]:
    """For the gradients of the input's products and of the hidden state's: one array in an LSTM."""
    from_x = call.x.new_empty((sizes.steps * sizes.rows, sizes.gates * sizes.hidden))
    return from_x, torch.empty_like(from_x) if call.cell == "gru" else from_x


def strides(call: Call, sizes: Sizes) -> tuple[int, int]:
    """Between steps and between rows, in positions."""
    return (1, sizes.steps) if call.batch_first else (sizes.rows, 1)
