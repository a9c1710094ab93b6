"""The registered ops, and the checks on every way into a kernel."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastrnn
from fastrnn import functional
from fastrnn._kernels.contract import Call
from fastrnn._ops import ops
from tests.oracle import CELLS, device_of

pytestmark = [pytest.mark.device, pytest.mark.parametrize("backend", ["cpu", "triton", "cuda"])]

WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


@pytest.fixture
def call(backend):
    shapes = [(1, 3), (1, 3), (12, 4), (12, 3), (12,), (12,)]
    x, *rest = (torch.randn(shape, device=device_of(backend)) for shape in [(2, 1, 4), *shapes])
    return Call("lstm", False, x, *x.new_zeros(2, 2, 1, dtype=torch.bool), *rest)


class Returns(TorchDispatchMode):
    """Counts the tensors that each forward op returns."""

    def __init__(self):
        super().__init__()
        self.counts = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is ops.forward:
            self.counts.append(len(result))
        return result


def test_without_gradients_nothing_is_saved(backend):
    layer = fastrnn.LSTM(4, 6, backend=backend, device=device_of(backend))
    x = torch.randn(2, 3, 4, device=device_of(backend))
    with Returns() as returns:
        layer(x)
        with torch.no_grad():
            layer(x)
        layer.requires_grad_(False)(x)
    training, *others = returns.counts
    assert training >= 5
    assert others == [3, 3]  # the output, h and c


@pytest.mark.parametrize("field", Call._fields[3:-1])
def test_forward_checks_every_tensor(backend, call, field):
    tensor = getattr(call, field)
    ops.forward(backend, "float32", False, *call[:-1])  # the job has its plan from here on
    for wrong in (torch.cat([tensor, tensor]), tensor.double()):
        with pytest.raises(ValueError, match=r"expected .*, found"):
            ops.forward(backend, "float32", False, *call._replace(**{field: wrong})[:-1])


def test_forward_refuses_an_lstm_without_c(backend, call):
    with pytest.raises(ValueError, match="state c"):
        ops.forward(backend, "float32", False, *call._replace(c=None)[:-1])


def test_backward_checks_what_it_is_given(backend, call):
    out, h, c, *saved = ops.forward(backend, "float32", True, *call[:-1])
    for arguments, message in (
        ((saved, out[:1], h, c), "grad_out of shape"),
        ((saved, out, h.double(), c), "grad_h in torch.float32"),
        ((saved, out, h, c.T), "grad_c of shape"),
        (([part[:1] for part in saved], out, h, c), "a saved tensor of shape"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.backward(backend, "float32", True, True, True, *arguments, *call[:-1])


@pytest.mark.slow_for_gru
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("full", [False, True])
def test_opcheck(backend, call, cell, full):
    """With every option, and with none. `autograd.py` differentiates them, outside the ops."""
    if cell == "gru":
        call = call._replace(
            cell=cell, c=None, **{name: getattr(call, name)[:9] for name in WEIGHTS}
        )
    if not full:
        x = call.x.transpose(0, 1)
        call = call._replace(
            batch_first=True, x=x, done=None, reset=None, bias_ih=None, bias_hh=None
        )
    returned = ops.forward(backend, "float32", True, *call[:-1])
    count = 2 + (cell == "lstm")
    incoming = [*returned[: count if full else 1], None, None][:3]
    torch.library.opcheck(ops.forward, (backend, "float32", full, *call[:-1]))
    needs = "float32", True, full, full
    torch.library.opcheck(ops.backward, (backend, *needs, returned[count:], *incoming, *call[:-1]))


def test_past_a_limit_is_an_error_before_any_allocation(backend):
    def zeros(*shape):
        return torch.zeros((), device=device_of(backend)).expand(shape)

    with pytest.raises(ValueError, match=r"T \* B of at most 2147483584, found 2147483648"):
        functional.gru(zeros(2**30, 2, 2**20), None, zeros(3, 2**20), zeros(3, 1), backend=backend)
    with pytest.raises(ValueError, match="at most 2147483584 weights"):
        functional.gru(
            zeros(1, 1, 1), None, zeros(3 << 20, 1), zeros(3 << 20, 1 << 20), backend=backend
        )
