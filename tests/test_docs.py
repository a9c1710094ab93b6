"""The code in the README, the docs and the examples runs."""

import atexit
import itertools
import re
import runpy
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from skrl.models.torch import GaussianMixin, Model

import fastrnn
from fastrnn.skrl import RecurrentMixin, Runner, evaluate
from tests.processes import ROOT
from tests.skrl import lab
from tests.skrl.environments import Noise

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert found
    return found


def run(page, **names):
    exec("\n".join(blocks(page, "python")), names)
    return names


@pytest.mark.parametrize("page", ["docs/layers.md", "docs/migration.md"])
def test_a_page_runs_from_the_top(page):
    run(page)


def test_the_model_of_streams_advances_twelve_states():
    model = run("docs/skrl.md")["Value"](2, action_space=Noise.action_space, device="cpu")
    states = [torch.zeros(size) for size in model.get_specification()["rnn"]["sizes"]]
    values, outputs = model.act({"observations": torch.randn(2, 2400), "rnn": states})
    assert (values.shape, sum(bool(state.any()) for state in outputs["rnn"])) == ((2, 1), 12)


def run_example(name, folder, monkeypatch, *arguments):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(atexit, "register", lambda function: function)  # skrl logs after pytest
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize("name", ["ppo", "sac", "camera"])
def test_an_example_trains_and_saves(name, tmp_path, monkeypatch):
    run_example(name, tmp_path, monkeypatch, "70")
    (checkpoint,) = tmp_path.glob("runs/*/checkpoints/agent_70.pt")
    stored = torch.load(checkpoint, weights_only=True)
    assert stored["policy_optimizer" if name == "sac" else "optimizer"]["state"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("ppo", 200), ("sac", -300), ("camera", 0.9)])
def test_an_example_learns(name, least, tmp_path, monkeypatch):
    names = run_example(name, tmp_path, monkeypatch)
    score = evaluate(names["agent"], names["env"], names["env"].num_envs).mean()
    print(name, score)
    assert score >= least


def test_the_control_loop_acts_as_the_agent_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = lab.lab(1)
    runner = Runner(env, lab.example("ant", 16))
    runner.run()
    observations, actions, _, done = (x[:, 0].numpy() for x in lab.play(runner, env, 20))
    robot = mock.Mock()
    robot.is_running.side_effect = [True] * 20 + [False]
    robot.observe.side_effect, robot.episode_ended.side_effect = list(observations), list(done)
    run("docs/export.md", runner=runner, robot=robot)
    applied = np.stack([call.args[0] for call in robot.apply.call_args_list])
    torch.testing.assert_close(applied, actions)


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
    for target in re.findall(r"\]\(([\w./]+\.\w+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target
