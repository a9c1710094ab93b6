"""CPU kernels for the fused cells that torch's recurrent layers call on CUDA without cuDNN."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _on_the_cpu(kernel):
    _library.impl(f"_thnn_fused_{kernel.__name__}", kernel, "CPU")


def _biased(gates, bias):
    return gates if bias is None else gates + bias


@_on_the_cpu
def lstm_cell(from_x, from_h, c, bias_x=None, bias_h=None):
    i, f, g, o = (_biased(from_x, bias_x) + _biased(from_h, bias_h)).chunk(4, 1)
    i, f, g, o = gates = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, torch.cat(gates, 1)


@_on_the_cpu
def lstm_cell_backward_impl(grad_h, grad_c, c_before, c, saved, has_bias):
    (i, f, g, o), squashed = saved.chunk(4, 1), c.tanh()
    grad_h, grad_c = (torch.zeros_like(c) if grad is None else grad for grad in (grad_h, grad_c))
    grad_c = grad_c + grad_h * o * (1 - squashed**2)
    slopes = g * i * (1 - i), c_before * f * (1 - f), i * (1 - g**2)
    grads = torch.cat([*(grad_c * slope for slope in slopes), grad_h * squashed * o * (1 - o)], 1)
    return grads, grad_c * f, grads.sum(0)


@_on_the_cpu
def gru_cell(from_x, from_h, h, bias_x=None, bias_h=None):
    x_r, x_z, x_n = _biased(from_x, bias_x).chunk(3, 1)
    h_r, h_z, h_n = _biased(from_h, bias_h).chunk(3, 1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    return n + z * (h - n), torch.cat([r, z, n, h, h_n], 1)


@_on_the_cpu
def gru_cell_backward(grad, saved, has_bias):
    r, z, n, h, h_n = saved.chunk(5, 1)
    grad_n = grad * (1 - z) * (1 - n**2)
    shared = grad_n * h_n * r * (1 - r), grad * (h - n) * z * (1 - z)
    from_x, from_h = torch.cat([*shared, grad_n], 1), torch.cat([*shared, grad_n * r], 1)
    return from_x, from_h, grad * z, from_x.sum(0), from_h.sum(0)
