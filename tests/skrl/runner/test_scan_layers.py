"""`mingru` and `lru` from YAML: in every agent, in graphs, and in export."""

import json

import onnx
import onnxruntime
import pytest
import torch
from skrl.envs.wrappers.torch import wrap_env

from fastrnn.skrl import Runner, export_policy
from tests.scans import stack
from tests.skrl import lab
from tests.skrl.lab import Recall, network
from tests.skrl.runner.test_runner_graphs import OnTheGpu
from tests.skrl.setups import weights

pytestmark = pytest.mark.parametrize("cell", ["mingru", "lru"])


def configured(name, cell, **agent):
    """Gives one of `lab`'s agents two layers of the cell wherever it has a recurrent layer."""
    text = json.dumps(getattr(lab, name)(**agent))
    for own in ('{"lstm": 8}', '{"gru": 8}'):
        text = text.replace(own, json.dumps({cell: [6, 2]}))
    assert cell in text
    return json.loads(text)


@pytest.mark.parametrize("name", ["ppo", "sac", "td3", "ddpg"])
def test_every_agent_trains_every_weight(name, cell):
    assert lab.trains_every_weight(Runner(lab.lab(), configured(name, cell, timesteps=8)))


def test_acting_sees_what_a_loop_over_episodes_does(cell):
    env = lab.lab()
    runner, calls = Runner(env, configured("ppo", cell)), []
    layer = getattr(runner.agent.policy, f"net_{cell}_1")
    layer.register_forward_hook(lambda _, given, results: calls.append((given[0], results[0])))
    ended = lab.play(runner, env, 12)[3][..., 0]
    x, found = (torch.cat(each[-12:], 1) for each in zip(*calls, strict=True))
    with torch.no_grad():
        expected, _ = stack(layer, x, torch.zeros(2, 4, *layer.state_sizes), ended.T)
    assert ended.any()
    torch.testing.assert_close(found, expected)


def test_a_key_of_torchs_layers_is_refused(cell):
    cfg = lab.ppo(network(f"[{cell}: {{hidden_size: 4, dropout: 0.1}}]"))
    with pytest.raises(ValueError, match=f"{cell}.*dropout"):
        Runner(lab.lab(), cfg)


@pytest.mark.parametrize("rows", [None, 4])
def test_an_export_acts_as_the_agent_does_in_real_numbers(cell, rows, tmp_path):
    env = lab.lab()
    runner = Runner(env, configured("ppo", cell))
    for file in ("policy.pt", "policy.onnx"):
        export_policy(runner.agent, tmp_path / file, rows)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    scripted = torch.jit.load(tmp_path / "policy.pt")
    graphs = str(scripted.inlined_graph), onnx.printer.to_text(onnx.load(tmp_path / "policy.onnx"))
    assert not [graph for graph in graphs if "fastrnn::" in graph or "as_complex" in graph]
    assert [each.name for each in session.get_inputs()] == ["obs", "h_in"]

    def by_onnx(*given):
        feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), given, strict=True)}
        return map(torch.from_numpy, session.run(None, feed))

    observations, actions, _, ended = lab.play(runner, env, 10)
    for step in (scripted, by_onnx):
        h = torch.zeros(2, 4, 12 if cell == "lru" else 6)
        for seen, wanted, done in zip(observations, actions, ended, strict=True):
            found, h = step(seen, h)
            torch.testing.assert_close(found, wanted)
            h = h * ~done


@pytest.mark.device
@pytest.mark.gpu
@pytest.mark.parametrize("name", lab.slow_but(["ppo", "sac"], "ppo"))
def test_graphed_equals_eager(name, cell, replays):
    learned = []
    for cuda_graph in (False, True):
        env = wrap_env(OnTheGpu(Recall(4)), "isaaclab", verbose=False)
        runner = Runner(env, configured(name, cell, timesteps=24, cuda_graph=cuda_graph))
        runner.run()
        learned.append(weights(runner.agent.policy))
    assert len(replays) > 22  # those of acting, and some of updates
    torch.testing.assert_close(*learned, rtol=0, atol=0)
