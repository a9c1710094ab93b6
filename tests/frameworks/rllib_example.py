"""Run by `make frameworks`, which installs RLlib apart. Its name keeps it out of other runs."""

import os
import runpy
import socket
import sys
from unittest import mock

import pytest
import torch

import fastrnn
from benchmarks.frameworks.setups import parameters
from tests.frameworks.checks import assert_learns_as_stock
from tests.processes import ROOT

os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # read when ray is imported
EXAMPLE = str(ROOT / "examples" / "rllib_module.py")


@pytest.fixture(autouse=True)
def _in_this_process(tmp_path, monkeypatch):
    """With no remote workers RLlib needs no cluster, so none is started, and no socket used."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(socket.socket, "connect", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr("ray.init", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr("ray.put", lambda value: value)
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")


def test_the_example_learns_the_weights_that_it_would_with_torchs_layers(monkeypatch):
    def train(ours):
        with monkeypatch.context() as patch:
            patch.setattr(fastrnn, "LSTM", fastrnn.LSTM if ours else torch.nn.LSTM)
            config = runpy.run_path(EXAMPLE)["config"]
            algorithm = config.training(train_batch_size_per_learner=256, num_epochs=2).build_algo()
            module = algorithm.get_module()
            assert isinstance(module.memories["pole"], fastrnn.modules.LSTM) == ours
            start = parameters(module=module)
            for _ in range(2):
                algorithm.train()
            return start, parameters(module=module)

    assert_learns_as_stock(train)


def test_the_example_balances_the_pole_far_longer_than_chance(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("return:")]
    returns = [float(line.split()[1]) for line in lines]
    assert sum(returns[-10:]) / 10 > 60  # acting at random lasts about 22 steps
