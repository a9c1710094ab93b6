import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import fastrnn
from tests.oracle import ALL_CELLS, by_episode, pair


def test_swaps_every_layer_and_keeps_what_refers_to_it():
    lstm, gru, ours = (
        nn.LSTM(4, 6, 2, proj_size=3),
        nn.GRU(4, 6).eval(),
        fastrnn.GRU(4, 6, backend="cpu"),
    )
    inner = nn.ModuleList([gru, gru, ours, nn.RNN(4, 6), nn.GRUCell(4, 6)])
    model = nn.ModuleDict({"lstm": lstm, "inner": inner})
    before, parameters = copy.deepcopy(model), list(model.parameters())
    optimiser, calls = torch.optim.SGD(parameters, lr=1), []
    gru.register_forward_hook(lambda *call: calls.append(call))
    random_state = torch.get_rng_state()

    assert fastrnn.convert(model) is model
    assert [type(layer) for layer in (model.lstm, *inner)] == [
        fastrnn.LSTM,
        *[fastrnn.GRU] * 3,
        fastrnn.RNN,
        nn.GRUCell,
    ]
    assert (inner[0] is inner[1], inner[0].training, inner[2].backend) == (True, False, "cpu")
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)

    inner[0](torch.randn(5, 3, 4), done=torch.rand(5, 3) < 0.3)[0].sum().backward()
    optimiser.step()
    assert len(calls) == 1
    assert not torch.equal(inner[0].weight_hh_l0, before.inner[0].weight_hh_l0)


@pytest.mark.parametrize("cell", ALL_CELLS)
@pytest.mark.parametrize("parametrised", [False, True])
def test_a_bare_layer_takes_masks_afterwards(cell, parametrised):
    theirs = pair(cell, batch_first=True, bidirectional=True)[1]
    if parametrised:
        parametrizations.orthogonal(theirs, "weight_hh_l0")
    layer = fastrnn.convert(copy.deepcopy(theirs))
    x, done = torch.randn(3, 5, 4), torch.rand(3, 5) < 0.3
    expected = by_episode(theirs, x, done=done)
    torch.testing.assert_close(layer(x, done=done), expected)
    if parametrised:
        parametrize.remove_parametrizations(layer, "weight_hh_l0")
    assert type(layer) is getattr(fastrnn, type(theirs).__name__.removeprefix("Parametrized"))
    assert not isinstance(theirs, type(layer))
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(x, done=done), expected)


@pytest.mark.parametrize("name", ["GRU", "RNN"])
def test_a_subclass_is_left_alone_with_a_warning(name):
    class Custom(getattr(nn, name)):
        pass

    with pytest.warns(UserWarning, match=rf"left 'core' alone, since Custom .* fastrnn\.{name} "):
        model = fastrnn.convert(nn.ModuleDict({"core": Custom(4, 6)}))
    assert type(model.core) is Custom


def test_not_a_module():
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, found dict"):
        fastrnn.convert({"policy": nn.GRU(4, 6)})
