"""The code in the README, the docs and the examples runs."""

import atexit
import doctest
import itertools
import re
import runpy
import shlex
import sys
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from skrl.memories.torch import RandomMemory
from skrl.models.torch import Model
from skrl.trainers.torch import SequentialTrainer

import fastrnn
import fastrnn.skrl
from fastrnn._cli import _parser
from fastrnn.skrl import RecurrentMixin, Runner, evaluate
from tests.processes import ROOT
from tests.skrl import lab, sample_models, versions
from tests.skrl.environments import Noise

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)
    assert found
    return found


def run(page, **names):
    exec("\n".join(blocks(page, "python")), names)
    return names


def public_names(*modules):
    named = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    return [pytest.param(value, id=name) for name, value in named.items() if callable(value)]


class _Checker(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        """The frameworks print as they train, which an example need not show."""
        return not want or super().check_output(want, got, optionflags)


def run_docstring(value, **given):
    runner = doctest.DocTestRunner(_Checker(), verbose=False, optionflags=doctest.ELLIPSIS)
    for test in doctest.DocTestFinder().find(value, globs=given):
        runner.run(test)
    assert runner.tries
    assert not runner.failures


@pytest.mark.parametrize("value", public_names(fastrnn, fastrnn.functional, fastrnn.skrl))
def test_a_public_name_has_an_example_that_runs(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(atexit, "register", lambda function: function)  # skrl logs after pytest
    run_docstring(value, **(given_to_agents() if value.__name__.endswith("_RNN") else {}))


def given_to_agents():
    """What the agents' examples say that the reader already has."""
    env = lab.lab(2)
    return {
        "env": env,
        "spaces": versions.spaces(env),
        "RandomMemory": RandomMemory,
        "SequentialTrainer": SequentialTrainer,
        "GaussianPolicy": lambda: sample_models.policy(env),
        "DeterministicPolicy": lambda: sample_models.actors(env)["policy"],
        "Value": lambda: sample_models.value(env),
        "Critic": lambda: sample_models.value(env, actions=True),
    }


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


def test_the_tutorial_learns_its_task(tmp_path, monkeypatch):
    task, *program = blocks("docs/tutorial.md", "python")
    (tmp_path / "recall.py").write_text(task)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(atexit, "register", lambda function: function)
    torch.manual_seed(0)
    try:
        exec("\n".join(program), names := {})
    finally:
        sys.modules.pop("recall", None)
        gymnasium.registry.pop("Recall-v0", None)
    assert evaluate(names["agent"], names["env"], 100).mean() > 0.6  # guessing earns 0.25
    assert (tmp_path / "policy.pt").exists()


@pytest.mark.parametrize("training", [False, True])
def test_the_readmes_model_is_the_same_before_and_after(training):
    class Policy(RecurrentMixin, Model):
        act = compute = None

        def __init__(self):
            Model.__init__(self, observation_space=Noise.observation_space, device="cpu")
            RecurrentMixin.__init__(self, num_envs=64, sequence_length=16)
            self.gru, self.head, self.log_std = fastrnn.GRU(3, 128), torch.nn.Linear(128, 2), 0.0

    inputs = {"observations": torch.randn(64, 3), "rnn": [torch.randn(1, 64, 128)]}
    if training:
        inputs["terminated"] = torch.rand(64, 1) < 0.1
    policy, names, results = Policy().train(training), {"itertools": itertools}, []
    for block in blocks("README.md", "python"):
        exec(block, names)
        if compute := names.pop("compute", None):
            results.append(compute(policy, inputs))
    before, after = results
    torch.testing.assert_close(before, after)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_parse_and_the_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    for shell in re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S):
        for line in re.findall(r"^(?:python -m )?fastrnn (.*)", shell, re.M):
            _parser().parse_args(shlex.split(line, comments=True))
    for target in re.findall(r"\]\(([\w./-]+\.\w+)[)#]", text):
        assert (page.parent / target).exists(), target
