"""What the two GPU backends share: the cards and precisions they serve, and what they save."""

import functools

import torch
from torch import Tensor

from fastrnn._backends.contract import Call, Sizes

_PRECISIONS = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}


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
    return "tf32" if dtype == torch.float32 and allows_tf32(device) else _PRECISIONS[dtype]


def allows_tf32(device: torch.device) -> bool:
    """Follows the flag that `nn.LSTM` follows."""
    if device.type != "cuda":
        return False
    setting = getattr(getattr(torch.backends.cudnn, "rnn", None), "fp32_precision", None)
    return bool(torch.backends.cudnn.allow_tf32) if setting is None else setting == "tf32"


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def saved_layout(call: Call, sizes: Sizes) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The cell's slots, then the states that entered each step."""
    positions, hidden = sizes.steps * sizes.rows, sizes.hidden
    layout: list[tuple[tuple[int, ...], torch.dtype]] = [
        ((positions, 4 * hidden), torch.float32),
        ((positions, hidden), call.x.dtype),
        ((positions, hidden), torch.float32),
    ]
    return layout[:2] if call.c is None else layout


def new_slots(call: Call, sizes: Sizes) -> Tensor:
    """For the input's products, in a call that saves nothing."""
    shape, dtype = saved_layout(call, sizes)[0]
    return call.x.new_empty(shape, dtype=dtype)


def new_gate_gradients(call: Call, sizes: Sizes) -> tuple[Tensor, Tensor]:
    """For the gradients of the input's products and of the hidden state's: one array in an LSTM."""
    from_x = call.x.new_empty((sizes.steps * sizes.rows, sizes.gates * sizes.hidden))
    return from_x, torch.empty_like(from_x) if call.cell == "gru" else from_x


def strides(call: Call, sizes: Sizes) -> tuple[int, int]:
    """Between steps and between rows, in positions."""
    return (1, sizes.steps) if call.batch_first else (sizes.rows, 1)
