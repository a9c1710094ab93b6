"""The error that tf32 and 16 bits must have: that of the reference with its operands rounded."""

from unittest import mock

import torch
from torch import nn

from fastrnn._kernels import reference
from tests.oracle import relative_error, tf32, to_tf32


class Rounded(torch.autograd.Function):
    """Rounds a value on the way forward with one function, and its gradient with another."""

    @staticmethod
    def forward(ctx, x, value, gradient):
        ctx.gradient = gradient
        return value(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.gradient(grad), None, None


def reference_with_rounded_operands(narrow):
    def linear(x, weight, bias=None):
        operands = (Rounded.apply(operand, narrow, torch.clone) for operand in (x, weight))
        return Rounded.apply(nn.functional.linear(*operands, bias), torch.clone, narrow)

    return mock.patch.object(reference, "linear", linear)


def assert_error_of_rounded_operands(problem, backend, precision):
    dtype = getattr(torch, precision, torch.float32)
    exact = problem.solve(None, dtype)
    narrow = to_tf32 if precision == "tf32" else lambda x: x.to(dtype).to(x.dtype)
    with reference_with_rounded_operands(narrow):
        alike = problem.solve("reference", dtype)
    with tf32(precision == "tf32"):
        found = problem.solve(backend, dtype)
    for name, expected in exact.items():
        allowed = 3 * relative_error(alike[name], expected)
        assert relative_error(found[name], expected) <= allowed, name
