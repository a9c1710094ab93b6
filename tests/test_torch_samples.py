"""The sample and error inputs that torch tests its own layers with."""

from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves, tree_map_only

import fastrnn
from tests.oracle import GPU, TOLERANCE, assert_close, parts

pytestmark = [pytest.mark.device, pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])]
DEVICE = "cuda" if GPU else "cpu"


@pytest.fixture
def entry(name):
    # Importing torch's test helpers would forbid every later test to set a backend's flags.
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal.common_modules import module_db

    (entry,) = (each for each in module_db if each.module_cls is getattr(torch.nn, name))
    return entry


def build(kind, sample):
    return kind(*sample.constructor_input.args, **sample.constructor_input.kwargs)


def solve(layer, sample):
    def leaf(tensor):
        return tensor.detach().to(layer.weight_hh_l0).requires_grad_()

    x, *hx = sample.forward_input.args
    packed = isinstance(x, PackedSequence)
    data, *hx = tree_map_only(torch.Tensor, leaf, [x.data if packed else x, *hx])
    out, state = layer(
        x._replace(data=data) if packed else data, *hx, **sample.forward_input.kwargs
    )
    results = [out.data if packed else out, *parts(state)]
    leaves = [data, *tree_leaves(hx), *layer.parameters()]
    loss = sum(result.square().sum() for result in results)
    return dict(enumerate([*results, *torch.autograd.grad(loss, leaves)]))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("training", [False, True])
def test_samples(entry, dtype, training):
    samples = entry.module_inputs_func(
        entry, DEVICE, dtype, True, training, with_packed_sequence=True
    )
    assert len(samples) >= 32
    for sample in samples:
        ours = build(getattr(fastrnn, entry.module_cls.__name__), sample).to(DEVICE, dtype)
        theirs = build(entry.module_cls, sample).to(DEVICE, torch.float64)
        theirs.load_state_dict(ours.state_dict())
        tolerance = TOLERANCE if dtype == torch.float32 else 1e-12
        assert_close(solve(ours.train(training), sample), solve(theirs, sample), tolerance)


def test_errors(entry):
    errors = entry.module_error_inputs_func(entry, DEVICE, torch.float32, False, False)
    assert errors
    kind = getattr(fastrnn, entry.module_cls.__name__)
    for error in errors:
        sample = error.module_error_input
        raises = pytest.raises(error.error_type, match=error.error_regex)
        if error.error_on.name == "CONSTRUCTION_ERROR":
            with raises:
                build(kind, sample)
        else:
            layer = build(kind, sample)
            with raises:
                layer(*sample.forward_input.args)
