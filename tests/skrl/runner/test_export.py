"""Exported policies act as their agents do, in a process without fastrnn."""

import json
import resource
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from skrl.models.torch import GaussianMixin, MultivariateGaussianMixin
from torch.nn.utils import parametrizations

import fastrnn
from fastrnn.skrl import RecurrentMixin, Runner, export_policy, wrap_env
from tests.processes import ROOT, python
from tests.skrl import lab, setups
from tests.skrl.environments import Noise
from tests.skrl.lab import CAMERA, network
from tests.skrl.sample_models import ByHand, Headed, Mixed, policy, value
from tests.skrl.versions import OBSERVATION_SCALER, OBSERVATIONS, act, evaluating, needs_v2

STEPS, ROWS = 20, 7


class Windowed(RecurrentMixin, Headed):
    """Takes an observation as three substeps, twice through one GRU and then an LSTM."""

    def __init__(self, env, width):
        Headed.__init__(self, env, width, 4, actions=False)
        RecurrentMixin.__init__(self, env.num_envs, 4, layers=["lstm", "gru", "gru"])
        self.gru, self.lstm = fastrnn.GRU(1, 1), fastrnn.LSTM(1, 4, backend="cpu")

    def features(self, inputs, role):
        x, outputs = inputs[OBSERVATIONS].unsqueeze(-1), None
        for layer in (self.gru, self.gru, self.lstm):
            x, outputs = self.recur(layer, x, inputs, outputs)
        return x[:, -1], outputs


class Normalized(Mixed):
    """Has computed weights, of both of torch's kinds."""

    def __init__(self, env, width):
        super().__init__(env, width)
        parametrizations.spectral_norm(self.head)
        parametrizations.orthogonal(self.rnn, "weight_hh_l0")
        torch.nn.utils.spectral_norm(self.rnn, "weight_ih_l0")


def from_yaml(cfg, **environment):
    env = lab.lab(ROWS, **environment)
    runner = Runner(env, cfg)
    runner.run()
    return runner.agent, env


def from_python(base, **options):
    env = Noise(num_envs=ROWS)
    models = {"policy": policy(env, base, **options), "value": value(env)}
    agent = setups.ppo(env, models, **setups.SCALERS)
    setups.trainer(env, agent, 16).train()
    return agent, env


IMAGE = network("[conv2d: [2, 8, 4], gru: 4]", 'permute(OBSERVATIONS["camera"], (0, 3, 1, 2))')
JOINED = network("[lstm: 4]", 'concatenate([net, OBSERVATIONS["joint-velocities"]])', name="top")
AGENTS = {
    "shared": lambda: from_yaml(lab.ppo()),
    "squashed": lambda: from_yaml(lab.sac(8), actions=spaces.Box(2, 4, (2,))),
    "td3": lambda: from_yaml(lab.td3(8), actions=spaces.Box(2, 4, (2,))),
    "ddpg": lambda: from_yaml(lab.ddpg(8)),
    "categorical": lambda: from_yaml(
        lab.ppo(network("[gru: [16, 2]]"), policy="CategoricalMixin"), actions=spaces.Discrete(9)
    ),
    "multi-categorical": lambda: from_yaml(
        lab.ppo(network("[gru: 8]"), policy="MultiCategoricalMixin"),
        actions=spaces.MultiDiscrete([5, 9]),
    ),
    "multivariate": lambda: from_yaml(lab.ppo(policy="MultivariateGaussianMixin")),
    "projected": lambda: from_yaml(lab.ppo(network("[lstm: {hidden_size: 6, proj_size: 3}]"))),
    "elman": lambda: from_yaml(
        lab.ppo(network("[rnn: 4, rnn: {hidden_size: 8, nonlinearity: relu}]"))
    ),
    "camera": lambda: from_yaml(lab.ppo(IMAGE + JOINED), observations=CAMERA),
    "skrl's own": lambda: from_yaml(lab.ppo(network("[8]"))),
    "mixin": lambda: from_python(Mixed, num_layers=2),
    "by hand": lambda: from_python(ByHand),
    "windows": lambda: from_python(Windowed),
    "computed weights": lambda: from_python(Normalized),
}


def likeliest(actions, outputs, space):
    if "net_output" not in outputs:
        return outputs.get("mean_actions", actions)
    sizes = space.nvec.tolist() if isinstance(space, spaces.MultiDiscrete) else [int(space.n)]
    return torch.cat([x.argmax(1, keepdim=True) for x in outputs["net_output"].split(sizes, 1)], 1)


@pytest.fixture(scope="module")
def robots(tmp_path_factory):
    """A folder for each agent: its files, what it did, and what they did."""
    home = tmp_path_factory.mktemp("robots")
    torch.set_num_threads(1)  # a module's fixture runs before a test's own
    for name, make in AGENTS.items():
        torch.manual_seed(0)
        agent, env = make()
        assert agent.checkpoint_modules[OBSERVATION_SCALER].running_mean.mean() > 4
        for weight in agent.policy.parameters():
            if weight.dim() > 1 and "categorical" in name:
                weight.detach().mul_(3)  # or a bias would decide every action
        for file in ("policy.pt", "policy.onnx"):
            export_policy(agent, home / name / file)

        evaluating(agent)
        observations, log = env.reset()[0], []
        for _ in range(STEPS):
            seen, (actions, outputs) = observations.clone(), act(agent, observations)
            observations, _, terminated, truncated, _ = env.step(actions)
            log.append(
                (seen, terminated | truncated, likeliest(actions, outputs, env.action_space))
            )
            if hasattr(agent, "reset_states"):
                agent.reset_states(terminated | truncated)
        columns = (torch.stack(column).detach().numpy() for column in zip(*log, strict=True))
        given = dict(zip(("observations", "done", "actions"), columns, strict=True))
        sizes = agent.policy.get_specification().get("rnn", {}).get("sizes", [])
        np.savez(home / name / "given.npz", **given, sizes=sizes)
    python(ROOT / "tests" / "skrl" / "runner" / "robot.py", home, cwd=home)
    return home


@pytest.mark.parametrize("file", ["policy.pt", "policy.onnx"])
@pytest.mark.parametrize("name", AGENTS)
def test_acts_as_the_agent_does(robots, name, file):
    expected = np.load(robots / name / "given.npz")["actions"]
    assert len(np.unique(expected)) > 1
    found = np.load(robots / name / f"{file}.npz")
    for rows in (1, ROWS):
        torch.testing.assert_close(found[str(rows)], expected[:, :rows], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", AGENTS)
def test_draws_no_random_numbers(robots, name):
    graph = str(torch.jit.load(robots / name / "policy.pt").inlined_graph)
    assert "aten::linear" in graph
    assert not [op for op in ("normal", "multinomial", "rand") if f"aten::{op}" in graph]


@pytest.mark.parametrize(
    ("name", "states"),
    [
        ("shared", "h_in c_in"),
        ("categorical", "h_in"),
        ("elman", "h_in h_in_1"),
        ("camera", "h_in h_in_1 c_in_1"),
        ("windows", "h_in c_in h_in_1 h_in_2"),
        ("by hand", "h_in"),
        ("skrl's own", ""),
    ],
)
def test_the_names_are_isaac_labs(robots, name, states):
    graph = onnx.load(robots / name / "policy.onnx").graph
    assert [each.name for each in graph.input] == ["obs", *states.split()]
    assert [each.name for each in graph.output] == ["actions", *states.replace("in", "out").split()]


@pytest.mark.parametrize("name", AGENTS)
def test_only_the_rows_of_the_onnx_outputs_are_symbolic(robots, name):
    given, graph = (
        np.load(robots / name / "given.npz"),
        onnx.load(robots / name / "policy.onnx").graph,
    )
    found = [
        [d.dim_param or d.dim_value for d in o.type.tensor_type.shape.dim] for o in graph.output
    ]
    states = [[layers, "rows", hidden] for layers, _, hidden in given["sizes"].tolist()]
    assert found == [["rows", given["actions"].shape[-1]], *states]


@pytest.mark.parametrize("mixin", [GaussianMixin, MultivariateGaussianMixin])
@pytest.mark.parametrize("clip_actions", [False, True])
def test_a_policy_that_clips_its_actions_stays_within_their_bounds(mixin, clip_actions, tmp_path):
    env = Noise()
    env.action_space = spaces.Box(np.float32([-1, -2, -1]), np.float32([1, 2, 1]))
    model = policy(env, mixin=mixin, clip_actions=clip_actions, cell=None)
    mean = torch.tensor([3.55, -3.55, 0.5])
    model.head.load_state_dict({"weight": 0 * model.head.weight, "bias": mean})
    for file in ("policy.pt", "policy.onnx"):
        export_policy(setups.ppo(env, {"policy": model}), tmp_path / file)
    x, session = torch.ones(1, 3), onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for (found,) in (
        torch.jit.load(tmp_path / "policy.pt")(x),
        session.run(None, {"obs": x.numpy()}),
    ):
        np.testing.assert_allclose(found[0], [1, -2, 0.5] if clip_actions else mean)


NESTED = spaces.Dict(
    z=spaces.Discrete(3, start=1), a=spaces.Tuple([lab.unbounded(2, 2), lab.unbounded(1)])
)


@pytest.mark.parametrize(
    ("space", "previous", "expected"),
    [
        (lab.unbounded(3), False, "observation 0 3"),
        (NESTED, False, "a.0 0 4, a.1 4 1, z 5 1"),
        (NESTED, True, "a.0 0 4, a.1 4 1, previous_action 5 3 [3] [0], previous_reward 8 1, z 9 1"),
        (
            spaces.MultiDiscrete([2, 3], start=[1, 0]),
            True,
            "observation 0 5 [2, 3] [1, 0], previous_action 5 3 [3] [0], previous_reward 8 1",
        ),
    ],
)
def test_a_file_carries_its_layout(space, previous, expected, tmp_path):
    env = lab.lab(observations=space, actions=spaces.Discrete(3))
    env = wrap_env(env, previous_action=previous, previous_reward=previous)
    trunk = network("[gru: 2]", f"inputs[{OBSERVATIONS!r}].float()")
    export_policy(Runner(env, lab.ppo(trunk, policy="CategoricalMixin")).agent, tmp_path / "a.pt")
    torch.jit.load(tmp_path / "a.pt", _extra_files=(files := {"layout": ""}))
    parts = [" ".join(map(str, part.values())) for part in json.loads(files["layout"])]
    assert ", ".join(parts) == expected


def test_an_observation_that_is_not_finite_counts_as_zero(robots):
    session = onnxruntime.InferenceSession(robots / "td3" / "policy.onnx")
    found, expected = (
        session.run(None, {"obs": np.float32([x]), "h_in": np.zeros((1, 1, 8), np.float32)})[1]
        for x in ([np.nan, np.inf, -1e20], [0, 0, 0])
    )
    np.testing.assert_array_equal(found, expected)


def test_a_full_disk_leaves_the_earlier_file(tmp_path):
    agent, path = setups.ppo(Noise(), {"policy": policy(Noise())}), tmp_path / "policy.pt"
    path.write_bytes(b"earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            export_policy(agent, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {path.name: b"earlier"}


def test_an_export_changes_nothing_in_the_training_that_follows(tmp_path):
    results = []
    for exports in (False, True):
        runner = Runner(lab.lab(), lab.ppo())
        runner.run()
        if exports:
            with torch.inference_mode():
                export_policy(runner.agent, str(tmp_path / "policy.pt"))
        runner.run()
        results.append(setups.weights(runner.agent.policy))
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Counting(Mixed):
    def features(self, inputs, role):
        features, outputs = super().features(inputs, role)
        return features.reshape(len(features), -1), outputs


def test_a_policy_that_fixes_its_rows_is_refused(tmp_path):
    agent = setups.ppo(Noise(), {"policy": policy(Noise(), Counting)})
    with pytest.raises(ValueError, match=r"x\.shape\[0\]"):
        export_policy(agent, tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


@needs_v2
def test_the_privileged_state_stays_behind(tmp_path):
    blind, seeing = network("[gru: 4]"), network("[gru: 4]", "STATES")
    export_policy(Runner(lab.lab(privileged=True), lab.ppo(blind, seeing)).agent, tmp_path / "a.pt")
    assert torch.jit.load(tmp_path / "a.pt")(torch.ones(2, 3), torch.ones(1, 2, 4))[0].shape == (
        2,
        1,
    )
    agent = Runner(lab.lab(privileged=True), lab.ppo(seeing, blind)).agent
    with pytest.raises(ValueError, match="privileged state"):
        export_policy(agent, tmp_path / "b.pt")


def test_bad_arguments(tmp_path):
    runner = Runner(lab.lab(), lab.ppo())
    with pytest.raises(ValueError, match=r"\.onnx or \.pt, found .*policy\.pth"):
        export_policy(runner.agent, tmp_path / "policy.pth")
    with pytest.raises(TypeError, match=r"runner\.agent, found Runner"):
        export_policy(runner, tmp_path / "policy.pt")


def test_without_onnx_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"\[onnx\] extra"):
        export_policy(Runner(lab.lab(), lab.ppo()).agent, tmp_path / "policy.onnx")
