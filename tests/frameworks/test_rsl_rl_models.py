"""Models of the user's, and rsl_rl's exporters, from rsl_rl 5 on."""

import types

import numpy as np
import onnxruntime
import pytest
import torch
from rsl_rl.models import MLPModel, RNNModel
from rsl_rl.modules import RNN
from rsl_rl.utils import unpad_trajectories
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from benchmarks.frameworks import with_rsl_rl
from tests.frameworks.checks import SMALL, assert_declines, assert_learns_as_stock
from tests.frameworks.rsl_rl_runs import ROWS, build, training

pytestmark = pytest.mark.filterwarnings("error:fastrnn leaves")


@pytest.mark.parametrize(
    ("algorithm", "plain"),
    [("PPO", "critic"), ("PPO", "actor"), ("Distillation", "teacher")],
)
def test_one_model_may_have_no_memory(algorithm, plain, calls):
    assert_learns_as_stock(training(algorithm, **{plain: {"class_name": "MLPModel"}}))
    assert calls


class Filming(with_rsl_rl.Environment):
    def get_observations(self):
        seen = super().get_observations()
        return seen.set("image", (seen["policy"][:, None] * seen["policy"][..., None])[:, None])


class Camera(MLPModel):
    """A convolution and then a memory, as people add one to a camera."""

    is_recurrent = True

    def __init__(self, *arguments, rnn_type, rnn_hidden_dim, rnn_num_layers, **keywords):
        super().__init__(*arguments, **keywords)
        self.convolution = nn.Sequential(nn.Conv2d(1, 2, 3, stride=2), nn.ELU(), nn.Flatten())
        self.rnn = RNN(8, rnn_hidden_dim, rnn_num_layers, rnn_type)

    def _get_latent_dim(self):
        return 8

    def get_latent(self, obs, masks=None, hidden_state=None):
        self.frames = obs["image"].flatten(0, -4)
        features = self.convolution(self.frames).view(*obs.batch_size, -1)
        return self.rnn(features, masks, hidden_state).squeeze(0)

    def reset(self, dones=None, hidden_state=None):
        self.rnn.reset(dones, hidden_state)

    def get_hidden_state(self):
        return self.rnn.hidden_state

    def detach_hidden_state(self, dones=None):
        self.rnn.detach_hidden_state(dones)


@pytest.mark.parametrize(
    ("algorithm", "role", "shape"), [("PPO", "actor", (8, 3)), ("Distillation", "student", (4, 6))]
)
def test_a_camera_is_served_and_convolves_no_padding(algorithm, role, shape, calls):
    runners, camera = [], {role: {"class_name": Camera}}
    assert_learns_as_stock(training(algorithm, env=Filming, then=runners.append, **camera))
    assert (*shape, 8) in calls
    stock, ours = (runner.alg.get_policy().frames for runner in runners)
    assert stock.shape != ours.shape == (24, 1, 5, 5)


class Skipping(RNNModel):
    """Adds the observations to the memory's output."""

    def get_latent(self, obs, masks=None, hidden_state=None):
        seen = obs["policy"] if masks is None else unpad_trajectories(obs["policy"], masks)
        assert seen.dim() == (2 if masks is None else 3)
        return super().get_latent(obs, masks, hidden_state) + seen.mean(-1, keepdim=True)


class Decaying(RNNModel):
    def get_latent(self, obs, masks=None, hidden_state=None):
        state = hidden_state and tuple(0.5 * part for part in hidden_state)
        return super().get_latent(obs, masks, state)


class Changing(RNNModel):
    """A subclass changes the memory's input."""

    def get_latent(self, obs, masks=None, hidden_state=None):
        x = self.change(MLPModel.get_latent(self, obs), masks)
        return self.rnn(x, masks, hidden_state).squeeze(0)


class Noisy(Changing):
    def change(self, x, masks):
        return x + 0.1 * torch.randn_like(x)


class NoisyByNumpy(Changing):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.random = np.random.default_rng(0)

    def change(self, x, masks):
        return x + 0.1 * torch.from_numpy(self.random.normal(size=x.shape)).float()


class NoisyLater(Changing):
    """Counts its rollouts and its minibatches, and adds noise from the second update on."""

    steps = 0

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.batches = []

    def change(self, x, masks):
        self.steps += not torch.is_grad_enabled()
        self.batches.append(None)
        return x + 0.01 * len(self.batches) * torch.randn_like(x) if self.steps > 8 else x


class Scheduled(Changing):
    """Counts its calls in an object of its own."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.schedule = types.SimpleNamespace(calls=0)

    def change(self, x, masks):
        self.schedule.calls += 1
        return x * (1 + 0.01 * self.schedule.calls)


class Tracking(Changing):
    """Keeps a running mean, in a scripted module."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.tracker = torch.jit.script(nn.BatchNorm1d(5))

    def change(self, x, masks):
        mean = self.tracker.running_mean.clone()
        self.tracker(x.flatten(0, -2))
        return x - mean


class Centring(Changing):
    def change(self, x, masks):
        return x - x.flatten(0, -2).mean(0)


class Gated(Changing):
    """Looks back over an episode, through a gate that starts closed: only its gradient differs."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.gate = nn.Parameter(torch.zeros(5))

    def change(self, x, masks):
        return x if masks is None else x + self.gate * x.cumsum(0)


class Scaling(RNNModel):
    """Writes to its input."""

    def get_latent(self, obs, masks=None, hidden_state=None):
        if masks is not None:
            obs["policy"].mul_(0.9)
        return super().get_latent(obs, masks, hidden_state)


class DroppingAfter(RNNModel):
    def get_latent(self, obs, masks=None, hidden_state=None):
        return nn.functional.dropout(super().get_latent(obs, masks, hidden_state), 0.2)


class Doubling(RNN):
    def forward(self, input, masks=None, hidden_state=None):
        return 2 * super().forward(input, masks, hidden_state)


def changed(change):
    def make(*arguments, **keywords):
        model = RNNModel(*arguments, **keywords)
        change(model)
        return model

    return make


class Normalising(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, -2)).view_as(x)


SERVED = {
    **{model.__name__: model for model in (Skipping, Decaying, Scaling, DroppingAfter)},
    **{model.__name__: model for model in Changing.__subclasses__()},
    "dropout": changed(lambda m: m.mlp.insert(0, nn.Dropout(0.5))),
    "batch norm": changed(lambda m: setattr(m, "obs_normalizer", Normalising(5))),
    "own memory": changed(lambda m: setattr(m, "rnn", Doubling(5, 8))),
}


@pytest.mark.parametrize("name", SERVED)
def test_a_model_of_the_users_is_served(name, calls):
    actor = {"class_name": SERVED[name], "obs_normalization": name != "batch norm"}
    assert_learns_as_stock(training(actor=actor, critic={"class_name": "MLPModel"}))
    assert calls == [ROWS] * (3 * 2 * 2)


class Bypassing(RNNModel):
    def get_latent(self, obs, masks=None, hidden_state=None):
        if masks is None:
            return super().get_latent(obs)
        out, _ = self.rnn.rnn(MLPModel.get_latent(self, obs), hidden_state)
        return unpad_trajectories(out, masks)


class Remembering(RNNModel):
    def reset(self, dones=None, hidden_state=None):
        if dones is None:
            super().reset(dones, hidden_state)


class LearningItsStart(RNNModel):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.start = nn.Parameter(torch.zeros(8))

    def get_latent(self, obs, masks=None, hidden_state=None):
        state = hidden_state and (hidden_state[0] + self.start, hidden_state[1])
        return super().get_latent(obs, masks, state)


class Subclassed(nn.LSTM): ...


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Bypassing, "expected a call of the memory's forward"),
        (Remembering, "to start from a state of zeros"),
        (LearningItsStart, "to start from a state of zeros"),
        (changed(lambda m: setattr(m, "other", nn.GRU(1, 1))), "critic.other .* in RNNModel"),
        (changed(lambda m: setattr(m.rnn, "rnn", Subclassed(5, 8))), "found Subclassed"),
        (changed(lambda m: spectral_norm(m.rnn.rnn, "weight_ih_l0")), "with buffers"),
    ],
)
def test_a_model_that_needs_its_padding_keeps_it(model, reason):
    assert_declines(training(critic={"class_name": model}), reason, tolerance=1e-5)


@pytest.mark.parametrize("name", ["Skipping", "own memory"])
def test_a_student_of_the_users_is_served(name, calls):
    assert_learns_as_stock(training("Distillation", student={"class_name": SERVED[name]}))
    assert set(calls) == {(4, 6, 5)}


@pytest.mark.parametrize("model", [Remembering, Noisy, NoisyLater, Scheduled, Centring])
def test_a_student_that_needs_single_steps_gets_them(model):
    train = training("Distillation", student={"class_name": model})
    assert_declines(train, "the student's steps .* found other", tolerance=1e-5)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("kind", ["jit", pytest.param("onnx", marks=pytest.mark.slow)])
def test_its_exporters_write_the_policy(cell, kind, tmp_path):
    sizes = SMALL._replace(cell=cell, layers=2)
    runner, stock = build(True, "PPO", sizes), build(False, "PPO", sizes).get_inference_policy()
    runner.learn(1)
    stock.load_state_dict(runner.get_inference_policy().state_dict())
    getattr(runner, f"export_policy_to_{kind}")(str(tmp_path), "policy")
    if kind == "jit":
        act = torch.jit.load(tmp_path / "policy")
        assert "fastrnn::" not in str(act.inlined_graph)
    else:
        session = onnxruntime.InferenceSession(tmp_path / "policy")
        states = {each.name: torch.zeros(2, 1, 8).numpy() for each in session.get_inputs()[1:]}

        def act(x):
            actions, *following = session.run(None, {"obs": x.numpy(), **states})
            states.update(zip(states, following, strict=False))
            return torch.from_numpy(actions)

    for x in torch.randn(5, 1, 5):
        torch.testing.assert_close(act(x), stock({"policy": x}))
