import sys

import gymnasium
import numpy as np
import onnxruntime
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from sb3_contrib.ppo_recurrent import MlpLstmPolicy
from stable_baselines3.common.env_util import make_vec_env

import fastrnn.sb3
from benchmarks.frameworks.setups import parameters
from tests.frameworks.checks import SMALL, assert_declines, assert_learns_as_stock, networks

pytestmark = pytest.mark.filterwarnings("error:fastrnn leaves")
VECTOR, IMAGE = spaces.Box(-1, 1, (5,)), spaces.Box(0, 255, (1, 36, 36), np.uint8)
SPACES = {
    "MlpLstmPolicy": VECTOR,
    "CnnLstmPolicy": IMAGE,
    "MultiInputLstmPolicy": spaces.Dict(vector=VECTOR, choice=spaces.Discrete(3)),
}


class Noise(gymnasium.Env):
    def __init__(self, seen, ends):
        self.observation_space, self.action_space, self.ends = seen, spaces.Box(-1, 1, (2,)), ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = map(bool, self.np_random.random(2) < self.ends / 2)
        return self.observation_space.sample(), -np.square(action).sum(), terminated, truncated, {}


def kind(ours):
    return (fastrnn.sb3 if ours else sb3_contrib).RecurrentPPO


def environment(policy="MlpLstmPolicy", ends=0.3):
    return make_vec_env(lambda: Noise(SPACES.get(policy, VECTOR), ends), 3, seed=0)


def build(ours, policy="MlpLstmPolicy", sizes=SMALL, use_sde=False, **network):
    network |= {"lstm_hidden_size": 8, "n_lstm_layers": sizes.layers, "net_arch": [8]}
    settings = {"n_steps": 8, "batch_size": 12, "n_epochs": 2, "seed": 0, "device": "cpu"}
    env = environment(policy, sizes.ends)
    return kind(ours)(policy, env, policy_kwargs=network, use_sde=use_sde, **settings)


def learn(model):
    start = parameters(policy=model.policy)
    return start, parameters(policy=model.learn(2 * 8 * 3).policy)


@networks("lstm")
def test_it_learns_stocks_weights_in_one_call_for_each_minibatch(sizes, calls):
    assert_learns_as_stock(lambda ours: learn(build(ours, sizes=sizes)))
    assert len(calls) == 2 * 2 * 2 * 2  # iterations, epochs, minibatches and LSTMs


@pytest.mark.parametrize(
    "changes",
    [
        {"policy": "CnnLstmPolicy", "features_extractor_kwargs": {"features_dim": 8}},
        {"policy": "MultiInputLstmPolicy"},
        {"shared_lstm": True, "enable_critic_lstm": False},
        {"enable_critic_lstm": False},
        {"use_sde": True, "lstm_kwargs": {"bias": False}},
    ],
    ids=["cnn", "dict", "shared", "plain critic", "sde"],
)
def test_every_kind_of_policy_is_served(changes, calls):
    assert_learns_as_stock(lambda ours: learn(build(ours, **changes)))
    assert calls


class Halving(MlpLstmPolicy):
    @staticmethod
    def _process_sequence(features, *rest):
        return MlpLstmPolicy._process_sequence(features / 2, *rest)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"policy": Halving}, "Halving overrides it"),
        (
            {"lstm_kwargs": {"dropout": 0.5}, "enable_critic_lstm": False},
            "lstm_actor.* expected dropout=0, found 0.5",
        ),
    ],
)
def test_a_policy_that_it_cannot_serve_is_left_to_stock(changes, reason):
    sizes = SMALL._replace(layers=2)
    assert_declines(lambda ours: learn(build(ours, sizes=sizes, **changes)), reason)


def replacing(layer):
    def train(ours):
        model = build(ours)
        model.policy.lstm_actor = layer()
        model.policy.optimizer.add_param_group({"params": model.policy.lstm_actor.parameters()})
        return learn(model)

    return train


def test_a_layer_that_is_replaced_later_is_served(calls):
    assert_learns_as_stock(replacing(lambda: torch.nn.LSTM(5, 8)))
    assert len(calls) == 2 * 2 * 2 * 2


def test_a_layer_of_the_users_that_is_put_in_later_is_left_to_stock():
    class Own(torch.nn.LSTM): ...

    assert_declines(replacing(lambda: Own(5, 8)), "found Own", tolerance=1e-5)


def predictions(model):
    random, state, found = np.random.default_rng(0), None, []
    for _ in range(5):
        x, starts = random.normal(size=(3, 5)), random.random(3) < 0.3
        actions, state = model.predict(x, state, starts, deterministic=True)
        found += [actions, *state]
    return found


@pytest.mark.parametrize("saved_by_us", [True, False])
def test_checkpoints_predict_and_resume_both_ways(saved_by_us, tmp_path, calls):
    saver = build(saved_by_us).learn(8)
    saver.save(tmp_path / "model.zip")
    loader = kind(not saved_by_us).load(tmp_path / "model.zip", device="cpu")
    torch.testing.assert_close(predictions(loader), predictions(saver))
    calls.clear()
    assert_learns_as_stock(
        lambda ours: learn(kind(ours).load(tmp_path / "model.zip", environment(), "cpu"))
    )
    assert calls


@pytest.mark.filterwarnings("error:Could not deserialize")
def test_a_checkpoint_opens_without_fastrnn(tmp_path, monkeypatch):
    model = build(True).learn(8)
    model.save(tmp_path / "model.zip")
    expected = predictions(model)
    for name in [name for name in sys.modules if name.split(".")[0] == "fastrnn"]:
        monkeypatch.setitem(sys.modules, name, None)
    stock = sb3_contrib.RecurrentPPO.load(tmp_path / "model.zip", device="cpu")
    assert type(stock.policy.lstm_actor) is torch.nn.LSTM
    torch.testing.assert_close(predictions(stock), expected)


def test_the_policy_exports_with_its_episode_starts(tmp_path):
    class Actor(torch.nn.Module):
        def __init__(self, ours):
            super().__init__()
            self.policy = build(ours).policy

        def forward(self, x, h, c, starts):
            actions, state = self.policy._predict(x, (h, c), starts, deterministic=True)
            return actions, *state

    inputs = {"x": torch.randn(2, 5), "h": torch.randn(1, 2, 8), "c": torch.randn(1, 2, 8)}
    example, path = (*inputs.values(), torch.zeros(2)), tmp_path / "actor.onnx"
    inputs["starts"] = torch.tensor([0.0, 1.0])
    torch.onnx.export(Actor(True), example, path, input_names=list(inputs), dynamo=False)
    found = onnxruntime.InferenceSession(path).run(None, {k: v.numpy() for k, v in inputs.items()})
    torch.testing.assert_close(tuple(map(torch.from_numpy, found)), Actor(False)(**inputs))
