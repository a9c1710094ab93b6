"""The arithmetic of each cell, in float32, on a tile of rows and hidden units.

`x0..x3` and `h0..h3` are each gate's product with the input and with the hidden state. Forward
leaves the slots `s0..s3` for backward. Those past a cell's gates or slots mean nothing. `carry` is
the state that passes to the next step without a product: c in an LSTM, and h itself in a GRU.
"""

import triton
import triton.language as tl

from fastrnn._kernels.triton.kernels.numerics import sigmoid, tanh


@triton.jit
def cell_forward(x0, x1, x2, x3, h0, h1, h2, h3, carry, CELL: tl.constexpr):
    """Returns h, the next carry and the slots."""
    if CELL == "lstm":  # slots: i, f, g, o
        s0, s1, s2, s3 = sigmoid(x0 + h0), sigmoid(x1 + h1), tanh(x2 + h2), sigmoid(x3 + h3)
        carry = s1 * carry + s0 * s2
        h = s3 * tanh(carry)
    elif CELL == "gru":  # slots: r, z, n, and the hidden state's half of n
        s0, s1 = sigmoid(x0 + h0), sigmoid(x1 + h1)
        s2, s3 = tanh(x2 + s0 * h2), h2
        carry = s2 + s1 * (carry - s2)
        h = carry
    elif CELL == "rnn_tanh":  # slot: h
        h = tanh(x0 + h0)
        s0, s1, s2, s3 = h, h, h, h
    elif CELL == "rnn_relu":  # likewise. As in torch, a NaN passes, and so does its gradient
        h = tl.where(x0 + h0 <= 0.0, 0.0, x0 + h0)
        s0, s1, s2, s3 = h, h, h, h
    else:
        tl.static_assert(False, "expected a cell of triton/kernels/cells.py")
    return h, carry, s0, s1, s2, s3


@triton.jit
def cell_backward(s0, s1, s2, s3, carry, grad_h, grad_carry, CELL: tl.constexpr):
    """Returns the gradients of the entering carry, of `x0..x3`, and of `h2`.

    Those of `h0`, `h1` and `h3` equal the input's.
    """
    if CELL == "lstm":
        squashed = tanh(s1 * carry + s0 * s2)
        total = grad_carry + grad_h * s3 * (1.0 - squashed * squashed)
        d0 = total * s2 * s0 * (1.0 - s0)
        d1 = total * carry * s1 * (1.0 - s1)
        d2 = total * s0 * (1.0 - s2 * s2)
        d3 = grad_h * squashed * s3 * (1.0 - s3)
        grad_carry, d2_hidden = total * s1, d2
    elif CELL == "gru":
        total = grad_carry + grad_h
        d2 = total * (1.0 - s1) * (1.0 - s2 * s2)
        d0 = d2 * s3 * s0 * (1.0 - s0)
        d1 = total * (carry - s2) * s1 * (1.0 - s1)
        d3, d2_hidden = d2, d2 * s0
        grad_carry = total * s1
    elif CELL == "rnn_tanh":
        d0 = grad_h * (1.0 - s0 * s0)
        d1, d2, d3, d2_hidden = d0, d0, d0, d0
    elif CELL == "rnn_relu":
        d0 = tl.where(s0 <= 0.0, 0.0, grad_h)
        d1, d2, d3, d2_hidden = d0, d0, d0, d0
    else:
        tl.static_assert(False, "expected a cell of triton/kernels/cells.py")
    return grad_carry, d0, d1, d2, d3, d2_hidden
