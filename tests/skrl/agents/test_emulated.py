"""Whole updates through the CUDA kernels, in the emulator, beside the reference backend's."""

import pytest
import torch

from tests.oracle import tf32
from tests.skrl.environments import Noise
from tests.skrl.sample_models import critics, policy, shared
from tests.skrl.setups import ppo, sac, trainer, weights

pytestmark = pytest.mark.emulated


def one_update(name, backend):
    """The benchmark's layers on a few rows: each optimizer step's gradients, and the weights."""
    torch.manual_seed(0)
    env, gradients = Noise(), []
    if name == "ppo":
        models = shared(env, cell="lstm", hidden=64, backend=backend)
        agent, steps = ppo(env, models, learning_epochs=1), 8
        optimizers = [agent.optimizer]
    else:
        options = {"cell": "gru", "hidden": 128, "backend": backend}
        models = {"policy": policy(env, **options)} | critics(env, **options)
        agent, steps = sac(env, models, learning_starts=9), 10
        optimizers = [agent.critic_optimizer, agent.policy_optimizer]

    def keep(optimizer, *_):
        gradients.append([weight.grad.clone() for weight in optimizer.param_groups[0]["params"]])

    for optimizer in optimizers:
        optimizer.register_step_pre_hook(keep)
    trainer(env, agent, steps).train()
    assert len(gradients) == 2
    return [*gradients[0], *gradients[1]], {role: weights(model) for role, model in models.items()}


@pytest.mark.parametrize("name", ["ppo", "sac"])
@pytest.mark.parametrize(
    ("rounded", "tolerance"), [(False, 1e-4), (True, 1e-2)], ids=["float32", "tf32"]
)
def test_an_update_equals_the_references(name, rounded, tolerance):
    with tf32(rounded):
        gradients, learnt = one_update(name, "cuda")
    expected_gradients, expected = one_update(name, "reference")
    for found, wanted in zip(gradients, expected_gradients, strict=True):
        assert (found - wanted).norm() < tolerance * wanted.norm()
    if not rounded:  # Adam takes a whole step by the sign of a gradient, however small
        torch.testing.assert_close(learnt, expected, rtol=0, atol=1e-4)
