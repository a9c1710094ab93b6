"""Functions that run one layer in one direction, time-major. They compile as a whole graph."""

from torch import Tensor

from fastrnn import _ops
from fastrnn._cells import CELLS
from fastrnn._kernels.contract import Call
from fastrnn._layers.arguments import as_mask, check_tensor, unpack_state
from fastrnn._layers.scan_function import scan

__all__ = ["gru", "lstm", "rnn", "scan"]


def lstm(
    x: Tensor,
    hx: tuple[Tensor, Tensor] | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    done: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Runs an LSTM whose state never crosses an episode boundary.

    Args:
        x: `[T, B, I]`.
        hx: `(h, c)`, each `[B, H]`, or None for zeros.
        weight_ih: `[4 * H, I]`, in torch's gate order, as are the three below.
        weight_hh: `[4 * H, H]`.
        bias_ih: `[4 * H]`.
        bias_hh: `[4 * H]`.
        done: `[T, B]` or `[T, B, 1]`; non-zero where an episode ended with that step.
        reset: likewise; non-zero where that step starts an episode.
        backend: `"auto"`, or the name of the one backend that may serve the call.

    Returns:
        The output `[T, B, H]`, and the final `(h, c)`, each `[B, H]`.

    Example:
        >>> import torch, fastrnn
        >>> weights = torch.nn.LSTM(3, 8).parameters()
        >>> x, done = torch.randn(5, 2, 3), torch.rand(5, 2) < 0.1
        >>> out, (h, c) = fastrnn.functional.lstm(x, None, *weights, done=done)
        >>> out.shape, h.shape
        (torch.Size([5, 2, 8]), torch.Size([2, 8]))
    """
    weights = (weight_ih, weight_hh, bias_ih, bias_hh)
    out, (h, c) = _layer("lstm", x, hx, weights, done, reset, backend)
    return out, (h, c)


def gru(
    x: Tensor,
    hx: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    done: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Runs a GRU whose state never crosses an episode boundary.

    The arguments are those of `lstm`, but the weights and biases have `3 * H` rows, and `hx` is one
    tensor `[B, H]`.

    Returns:
        The output `[T, B, H]`, and the final state `[B, H]`.

    Example:
        >>> import torch, fastrnn
        >>> weights = torch.nn.GRU(3, 8).parameters()
        >>> x, done = torch.randn(5, 2, 3), torch.rand(5, 2) < 0.1
        >>> out, h = fastrnn.functional.gru(x, None, *weights, done=done)
        >>> out.shape, h.shape
        (torch.Size([5, 2, 8]), torch.Size([2, 8]))
    """
    weights = (weight_ih, weight_hh, bias_ih, bias_hh)
    out, (h,) = _layer("gru", x, hx, weights, done, reset, backend)
    return out, h


def rnn(
    x: Tensor,
    hx: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    done: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
    nonlinearity: str = "tanh",
) -> tuple[Tensor, Tensor]:
    """Runs Elman's RNN, whose state never crosses an episode boundary.

    The arguments are those of `lstm`, but the weights and biases have `H` rows, `hx` is one tensor
    `[B, H]`, and `nonlinearity` is `"tanh"` or `"relu"`.

    Returns:
        The output `[T, B, H]`, and the final state `[B, H]`.

    Example:
        >>> import torch, fastrnn
        >>> weights = torch.nn.RNN(3, 8).parameters()
        >>> x, done = torch.randn(5, 2, 3), torch.rand(5, 2) < 0.1
        >>> out, h = fastrnn.functional.rnn(x, None, *weights, done=done, nonlinearity="relu")
        >>> out.shape, h.shape
        (torch.Size([5, 2, 8]), torch.Size([2, 8]))
    """
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"expected nonlinearity to be 'tanh' or 'relu', found {nonlinearity!r}")
    weights = (weight_ih, weight_hh, bias_ih, bias_hh)
    out, (h,) = _layer("rnn_" + nonlinearity, x, hx, weights, done, reset, backend)
    return out, h


def _layer(
    cell: str,
    x: Tensor,
    hx: object,
    weights: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    done: Tensor | None,
    reset: Tensor | None,
    backend: str,
) -> tuple[Tensor, list[Tensor]]:
    for name, tensor, axes in (
        ("x", x, 3),
        ("weight_ih", weights[0], 2),
        ("weight_hh", weights[1], 2),
    ):
        check_tensor(name, tensor)
        if tensor.dim() != axes:
            raise ValueError(f"expected {name} to have {axes} axes, found {list(tensor.shape)}")
    for name, bias in (("bias_ih", weights[2]), ("bias_hh", weights[3])):
        if bias is not None:
            check_tensor(name, bias)
    if hx is None:
        zeros = x.new_zeros(x.shape[1], weights[1].shape[1])
        hx = zeros if CELLS[cell].states == 1 else (zeros, zeros)
    h, *c = unpack_state(CELLS[cell].module, CELLS[cell].states, hx)
    if h.dim() != 2:
        expected = [x.shape[1], weights[1].shape[1]]
        raise ValueError(f"expected the state h of shape {expected}, found {list(h.shape)}")
    done = None if done is None else as_mask("done", done, x, False)
    reset = None if reset is None else as_mask("reset", reset, x, False)
    call = Call(cell, False, x, done, reset, h, c[0] if c else None, *weights)
    return _ops.run(backend, call) or _ops.run_in_torch(call)
