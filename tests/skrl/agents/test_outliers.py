"""No single number from the environment, and no single gradient, ruins a run."""

import math

import pytest
import torch
from skrl.resources.preprocessors.torch import RunningStandardScaler

from fastrnn.skrl._agents.common import scalers
from tests.skrl.agents.test_silent_faults import Faulty
from tests.skrl.environments import Noise
from tests.skrl.setups import SCALERS, ddpg, ppo, sac, scaler, td3, train_and_expect_change, trainer
from tests.skrl.versions import OBSERVATION_SCALER, act, evaluating


def scaled(make, env, **cfg):
    return make(
        env, **cfg, **SCALERS if make is ppo else scaler("observation", 3) | {"batch_size": 32}
    )


@pytest.mark.filterwarnings("ignore:the observations")
@pytest.mark.parametrize(
    ("make", "bad"), [(ppo, 1e20), (ppo, -1e6), (sac, 1e20), (sac, 1e6), (td3, -1e12), (ddpg, 3e38)]
)
def test_one_huge_observation_leaves_the_scaler_right(make, bad):
    env = Faulty(source="observations", bad=bad)
    agent = scaled(make, env)
    train_and_expect_change(env, agent, 16)
    own = agent.checkpoint_modules[OBSERVATION_SCALER]
    assert own.running_mean.tolist() == pytest.approx([5] * 3, abs=1)
    assert own.running_variance.sqrt().tolist() == pytest.approx([3] * 3, abs=1)


@pytest.mark.parametrize("make", [ppo, sac, td3, ddpg])
def test_a_reward_beyond_the_limit_is_left_out_as_an_infinite_one_is(tmp_path, make):
    learnt, experiment = (
        [],
        {"directory": str(tmp_path), "write_interval": 99, "checkpoint_interval": 0},
    )
    for bad in (-1e20, math.inf):
        torch.manual_seed(0)
        env = Faulty(source="rewards", bad=bad)
        agent = scaled(make, env, experiment=experiment)
        with pytest.warns(match="rewards of environment 5"):
            train_and_expect_change(env, agent, 10)
        rewards = {tag: data for tag, data in agent.tracking_data.items() if "Reward" in tag}
        learnt.append([agent.policy.state_dict(), rewards])
    torch.testing.assert_close(*learnt, rtol=0, atol=0)


def test_a_huge_reward_within_the_limit_hardly_widens_the_value_scaler():
    env = Faulty(source="rewards", bad=-1e9)
    agent = scaled(ppo, env)
    train_and_expect_change(env, agent, 16)
    assert agent.checkpoint_modules["value_preprocessor"].running_variance.sqrt() < 50


@pytest.mark.parametrize("make", [ppo, sac])
def test_numbers_that_are_all_large_are_no_outliers(make):
    class Large(Noise):
        def reset(self):
            return 1e7 * super().reset()[0], {}

        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, 1e7 * rewards, *rest

    env = Large(num_envs=8)
    agent = scaled(make, env)
    trainer(env, agent, 16).train()
    own = agent.checkpoint_modules[OBSERVATION_SCALER]
    assert own.running_variance.sqrt().tolist() == pytest.approx([3e7] * 3, rel=0.3)
    if make is ppo:
        assert agent.checkpoint_modules["value_preprocessor"].running_variance.sqrt() > 5e6


def test_a_large_rollout_gives_a_scaler_skrls_statistics_without_the_outlier():
    ours, theirs = (RunningStandardScaler(3, device="cpu") for _ in range(2))
    x = torch.tensor([0, 1e4, -3]) + torch.tensor([1, 0.1, 50]) * torch.randn(9000, 3)
    x[0, 0] = 0
    theirs(x, train=True)
    x[0, 0] = 1e9
    scalers.learn_observations(ours, x)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_with_ruined_scalers_plays_as_it_is_and_trains_again(tmp_path):
    env = Noise()
    agent = evaluating(scaled(ppo, env))
    both = [agent.checkpoint_modules[name] for name in (OBSERVATION_SCALER, "value_preprocessor")]
    both[0].running_variance[1], both[1].running_mean[0] = math.inf, math.nan
    agent.save(tmp_path / "ruined.pt")
    agent.load(tmp_path / "ruined.pt")
    act(agent, torch.ones(4, 3))
    assert both[0].running_variance[1] == math.inf
    train_and_expect_change(env, agent, 8)
    assert all(buffer.isfinite().all() for own in both for buffer in own.buffers())


@pytest.mark.parametrize("make", [ppo, sac])
def test_a_nan_observation_in_evaluation_reaches_no_action_or_state(make):
    agent = evaluating(make(Noise()))
    for observations in (torch.full((4, 3), math.nan), torch.ones(4, 3)):
        assert act(agent, observations)[0].isfinite().all()


@pytest.mark.parametrize(
    ("make", "kind", "limit"),
    [
        (ppo, torch.optim.RMSprop, 0.5),
        (ppo, torch.optim.Adagrad, 0),
        (sac, torch.optim.SGD, 0),
        (td3, torch.optim.RAdam, 0.5),
        (ddpg, torch.optim.RMSprop, 0),
    ],
)
def test_any_optimizer_skips_a_step_whose_gradient_is_nan(make, kind, limit):
    env, factors = Noise(), iter([math.nan])
    agent = make(env, grad_norm_clip=limit)
    weights = {
        p
        for model in (agent.policy, agent.models.get("value"))
        if model
        for p in model.parameters()
    }
    setattr(agent, "optimizer" if make is ppo else "policy_optimizer", kind(list(weights), lr=1e-3))
    agent.policy.head.weight.register_hook(lambda grad: grad * next(factors, 1))
    with pytest.warns(match="gradients were NaN or infinite"):
        train_and_expect_change(env, agent, 12)
