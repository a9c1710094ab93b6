"""What users stored with release f221da6 gives the results that it gave there.

Each folder in tests/data/f221da6 is a run of that release's recipe, with layers of four units, on
`stored_task`. `results.json` holds what the functions here returned under that release.
"""

import json
import re
import shutil

import numpy as np
import pytest
import torch

from tests.processes import ROOT
from tests.skrl.versions import OBSERVATIONS, V1

STORED = ROOT / "tests" / "data" / "f221da6"
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
each_agent = pytest.mark.parametrize("agent", ["ppo", "sac", "td3", "ddpg"])


def assert_as_released(name, found, tolerance=1e-4):
    expected = json.loads((STORED / "results.json").read_text())[name]
    assert found == pytest.approx(expected, rel=tolerance, abs=tolerance)


def inputs(*shape):
    return torch.arange(torch.Size(shape).numel()).reshape(shape).sin()


def evaluated(fastrnn):
    printed = fastrnn("eval run --episodes 4 --device cpu")
    return [float(x) for x in re.search(r"mean: (\S+), .*: (\S+)", printed).groups()]


def exported(fastrnn, width=7):
    fastrnn("export run policy.pt")
    results = torch.jit.load("policy.pt")(inputs(2, width), inputs(1, 2, 4), -inputs(1, 2, 4))
    return torch.cat([x.flatten() for x in results]).tolist()


def resumed(fastrnn):
    """The policy's weights, each as its norm, after as many transitions again."""
    assert "trained on 24 transitions" in fastrnn("train --resume run --timesteps 24 --device cpu")
    return [x.norm().item() for x in torch.load("run/agent.pt")["policy"].values()]


def unpickled(name):
    policy = torch.load(STORED / f"{name}.pt", weights_only=False).eval()
    states = [inputs(1, 2, size) for *_, size in policy.get_specification()["rnn"]["sizes"]]
    actions, *_, outputs = policy.act({OBSERVATIONS: inputs(2, 3), "rnn": states}, role="policy")
    results = outputs.get("mean_actions", actions), *outputs["rnn"]
    return torch.cat([x.flatten() for x in results]).tolist()


@each_agent
def test_a_run_evaluates_exports_and_resumes(fastrnn, agent):
    shutil.copytree(STORED / agent, "run")
    assert_as_released(f"{agent} evaluated", evaluated(fastrnn))
    assert_as_released(f"{agent} exported", exported(fastrnn))
    assert_as_released(f"{agent} resumed", resumed(fastrnn))


def test_a_run_keeps_its_flat_image_and_takes_any_action(fastrnn):
    shutil.copytree(STORED / "camera", "run")
    assert_as_released("camera evaluated", evaluated(fastrnn))
    assert_as_released("camera exported", exported(fastrnn, width=57))
    resumed(fastrnn)  # whose discrete draws differ between versions of torch
    transitions, returns, _ = np.loadtxt("run/episodes.csv", delimiter=",", skiprows=1).T
    assert returns[transitions > 24].max() > 10  # which is all that the mask's one action earns


@pytest.mark.parametrize("agent", ["ppo", "sac", "td3"])
@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 cannot open the generators of NumPy 2")
def test_a_pickled_policy_of_the_runners_acts(agent):
    name = f"{agent}-policy-skrl-{2 - V1}"
    assert_as_released(name, unpickled(name))
