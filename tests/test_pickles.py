"""Layers that an earlier release pickled."""

import pytest
import torch
from torch import nn

import fastrnn
from tests.oracle import by_episode
from tests.processes import ROOT

# `torch.save` of a dict of layers under these names, by commit 3a0b173.
RELEASED = ROOT / "tests" / "data" / "layers_3a0b173.pt"


@pytest.mark.parametrize(
    ("name", "kind", "options", "backend"),
    [
        ("lstm", "LSTM", {"num_layers": 2, "bidirectional": True}, "auto"),
        ("gru", "GRU", {"batch_first": True}, "cpu"),
        ("converted", "LSTM", {"proj_size": 2}, "auto"),
    ],
)
def test_a_released_pickle_opens_and_runs(name, kind, options, backend):
    ours = torch.load(RELEASED, weights_only=False)[name]
    assert (type(ours), ours.backend) == (getattr(fastrnn, kind), backend)
    theirs = getattr(nn, kind)(4, 3, **options)
    theirs.load_state_dict(ours.state_dict())
    x, done = torch.randn(5, 3, 4), torch.rand(5, 3) < 0.3
    torch.testing.assert_close(ours(x, done=done), by_episode(theirs, x, done=done))
