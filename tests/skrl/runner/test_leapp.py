"""Isaac Lab's own exporter, which traces through a tensor subclass."""

import pytest
import torch

from tests.processes import python
from tests.skrl.versions import needs_v2

leapp = pytest.importorskip("leapp")
from tests.skrl.runner.leapp_export import FORMATS, POLICIES, export, play  # noqa: E402

pytestmark = [needs_v2, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", POLICIES)
def test_a_trace_holds_plain_torch_and_equals_eager(name, tmp_path):
    policy = POLICIES[name]()
    states = policy.zeros
    traced = torch.jit.load(export(policy, "jit-trace", tmp_path).with_name("policy.pt"))
    assert "fastrnn::" not in str(traced.inlined_graph)
    for observations, expected in zip(*play(policy), strict=True):
        actions, *states = traced(observations, *states)
        torch.testing.assert_close(actions, expected)


REPLAY = """
import sys
sys.modules["fastrnn"] = sys.modules["skrl"] = None
import leapp, torch
for path, (observations, expected) in torch.load("cases", weights_only=True).items():
    graph = leapp.InferenceManager(path)  # which feeds the states back
    found = [graph.run_policy({"policy/obs": x})["policy/actions"].clone() for x in observations]
    torch.testing.assert_close(torch.stack(found), expected, msg=lambda text: f"{path}: {text}")
    print("equal")
"""


@pytest.mark.slow
def test_every_format_runs_without_fastrnn_and_equals_eager(tmp_path):
    python("-m", "tests.skrl.runner.leapp_export", tmp_path, CUDA_VISIBLE_DEVICES="")
    lines = python("-c", REPLAY, cwd=tmp_path, CUDA_VISIBLE_DEVICES="").stdout.splitlines()
    assert lines.count("equal") == len(POLICIES) * len(FORMATS)
