"""The code in the README and the docs runs."""

import atexit
import itertools
import re

import pytest
import torch
from skrl.models.torch import GaussianMixin, Model

import fastrnn
from fastrnn.skrl import RecurrentMixin
from tests.processes import ROOT
from tests.skrl.environments import Noise

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run(page, **names):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert blocks
    exec("\n".join(blocks), names)
    return names


@pytest.mark.parametrize("page", ["docs/layers.md", "docs/skrl.md"])
def test_a_page_runs_from_the_top(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(atexit, "register", lambda function: function)  # skrl logs after pytest
    run(page)


@pytest.mark.parametrize("training", [False, True])
def test_the_readmes_model_is_the_same_before_and_after(training):
    imports = {kind.__name__: kind for kind in (RecurrentMixin, GaussianMixin, Model, itertools)}
    names = run("README.md", **imports, torch=torch, nn=torch.nn, fastrnn=fastrnn)
    spaces = {"observation_space": Noise.observation_space, "action_space": Noise.action_space}
    policy = names["Policy"](Noise, **spaces).train(training)
    inputs = {"observations": torch.randn(64, 3), "rnn": [torch.randn(1, 64, 128)]}
    if training:
        inputs["terminated"] = torch.rand(64, 1) < 0.1
    torch.testing.assert_close(names["compute"](policy, inputs), policy.compute(inputs))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([\w/]+\.\w+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target
