import gymnasium
import numpy as np
import pytest
import torch
from torch import distributions

from fastrnn.skrl import SquashedGaussianMixin
from tests.skrl.environments import Noise
from tests.skrl.sample_models import policy
from tests.skrl.versions import OBSERVATIONS, log_prob_of

LOW, HIGH = torch.tensor([-1.0, 2.0]), torch.tensor([3.0, 2.5])


@pytest.fixture
def model():
    env = Noise(action_space=gymnasium.spaces.Box(LOW.numpy(), HIGH.numpy()))
    return policy(env, mixin=SquashedGaussianMixin, cell=None, clip_actions=True)


def exact(model, x):
    normal = distributions.Normal(model.head(x).double(), model.log_std.double().exp())
    scale = distributions.AffineTransform((HIGH + LOW).double() / 2, (HIGH - LOW).double() / 2)
    return distributions.TransformedDistribution(normal, [distributions.TanhTransform(), scale])


@pytest.mark.parametrize("training", [False, True])
def test_log_probability_is_that_of_torchs_transformed_normal(model, training):
    x = torch.randn(200, 3)
    returned = model.train(training).act({OBSERVATIONS: x})
    expected = exact(model, x).log_prob(returned[0].double()).sum(1, keepdim=True)
    torch.testing.assert_close(log_prob_of(returned), expected.float(), rtol=1e-3, atol=1e-3)
    mean = (HIGH + LOW + (HIGH - LOW) * model.head(x).tanh()) / 2
    torch.testing.assert_close(returned[-1]["mean_actions"], mean)


def test_saturated_actions_stay_in_bounds_and_replay_exactly(model):
    inputs = {OBSERVATIONS: 30 * torch.randn(200, 3)}
    acted = model.eval().act(inputs)
    assert ((acted[0] >= LOW) & (acted[0] <= HIGH)).all()
    assert (acted[0] == HIGH).any()
    replayed = model.train().act(inputs | {"taken_actions": acted[0].detach()})
    assert torch.equal(log_prob_of(replayed), log_prob_of(acted))
    log_prob_of(model.act(inputs)).sum().backward()
    assert model.head.weight.grad.isfinite().all()


def test_entropy_estimates_the_mean_surprise(model):
    x = torch.ones(20_000, 3)
    surprise = -log_prob_of(model.act({OBSERVATIONS: x})).mean()
    torch.testing.assert_close(model.get_entropy().sum(1).mean(), surprise, rtol=0, atol=0.03)


def test_needs_bounds():
    with pytest.raises(ValueError, match="finite bounds, found Box"):
        policy(
            Noise(action_space=gymnasium.spaces.Box(-np.inf, 1, (2,))), mixin=SquashedGaussianMixin
        )
