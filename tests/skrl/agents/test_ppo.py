import collections
import contextlib

import gymnasium
import pytest
import torch
from skrl.resources.schedulers.torch import KLAdaptiveLR

import fastrnn
from fastrnn.skrl import PPO_RNN, SquashedGaussianMixin
from tests.skrl.environments import WAYS_TO_RESET, Logged, Noise
from tests.skrl.sample_models import ByHand, Categorical, policy, shared, value
from tests.skrl.setups import SCALERS, frozen_ppo, ppo, train_and_expect_change, trainer, weights
from tests.skrl.versions import (
    OBSERVATION_SCALER,
    OBSERVATIONS,
    V1,
    gaussian,
    needs_v2,
    ours_and_stock,
    stock,
)

OWN_TAGS = "Policy / Clip fraction", "Policy / KL divergence", "Value / Explained variance"
FROZEN = {"learning_rate": 0.0, "learning_epochs": 1}


def memoryless(env):
    return {"policy": policy(env, cell=None), "value": value(env, cell=None)}


def replays(model):
    return [(inputs, features) for inputs, features in model.calls if "terminated" in inputs]


@ours_and_stock("ppo")
def test_training_sees_what_living_through_the_episode_did(kind):
    env = Logged(Noise())
    agent = ppo(env, kind=kind, **FROZEN)
    trainer(env, agent, 24).train()
    for model in (agent.policy, agent.value):
        expected = model.living_through(env).flatten(0, 1)
        assert len(replays(model)) == 6
        for inputs, features in replays(model):
            torch.testing.assert_close(features, expected[env.find(inputs[OBSERVATIONS])])


@ours_and_stock("ppo", faulty=[2])
def test_models_see_truncation_in_terminated(kind):
    env = Logged(Noise(termination=0, truncation=0.5))
    agent = ppo(env, kind=kind, **FROZEN)
    trainer(env, agent, 8).train()
    inputs, _ = replays(agent.policy)[0]
    expected = env.logged("truncated").flatten(0, 1)[env.find(inputs[OBSERVATIONS])]
    assert torch.equal(inputs["terminated"], expected)


@ours_and_stock("ppo", raises=(AssertionError, ValueError))
@pytest.mark.parametrize(("rollouts", "mini_batches"), [(8, 3), (7, 2), (6, 1), (8, 2), (4, 50)])
def test_each_epoch_has_every_sequence_once_whole_and_in_a_new_order(kind, rollouts, mini_batches):
    env = Logged(Noise(num_envs=5))
    cfg = FROZEN | {"learning_epochs": 2, "rollouts": rollouts, "mini_batches": mini_batches}
    agent = ppo(env, kind=kind, **cfg)
    trainer(env, agent, rollouts).train()
    seen = torch.cat([env.find(inputs[OBSERVATIONS]) for inputs, _ in replays(agent.policy)])
    first, second = (epoch.tolist() for epoch in seen.view(2, -1, 4))
    expected = [
        [min(start + step, rollouts - 1) * 5 + row for step in range(4)]
        for start in range(0, rollouts, 4)
        for row in range(5)
    ]
    assert sorted(first) == sorted(second) == expected
    assert first != second


@ours_and_stock("ppo")
def test_scalers_stand_still_until_the_update_is_over(kind):
    env = Logged(Noise())
    agent = frozen_ppo(env, memoryless(env), kind, **SCALERS)
    trainer(env, agent, 16).train()
    assert len(agent.steps) == 4


def test_scalers_count_each_transition_once_and_no_padding():
    env = Logged(Noise())
    agent = ppo(env, rollouts=7, **SCALERS)
    trainer(env, agent, 14).train()
    scaler = agent.checkpoint_modules[OBSERVATION_SCALER]
    assert scaler.current_count == 1 + 14 * env.num_envs
    mean = env.logged("observations").sum((0, 1)) / scaler.current_count
    torch.testing.assert_close(scaler.running_mean.float(), mean.float())


SETUPS = {
    "separate": lambda env: {
        "policy": policy(env, num_layers=2),
        "value": value(env, cell="gru", hidden=5, batch_first=True),
    },
    "shared": shared,
    "by hand": lambda env: {"policy": policy(env, ByHand), "value": value(env, ByHand)},
    "by hand and shared": lambda env: shared(env, ByHand),
    "memoryless value": lambda env: {"policy": policy(env), "value": value(env, cell=None)},
    "memoryless policy": lambda env: {"policy": policy(env, cell=None), "value": value(env)},
    "privileged": lambda env: {"policy": policy(env), "value": value(env, privileged=True)},
    "categorical": lambda env: {"policy": Categorical(env), "value": value(env)},
    "squashed": lambda env: {
        "policy": policy(env, mixin=SquashedGaussianMixin),
        "value": value(env),
    },
}
SPACES = {
    "privileged": {"state_space": gymnasium.spaces.Box(0, 1e4, (2,))},
    "categorical": {"action_space": gymnasium.spaces.Discrete(3)},
}
each_setup = pytest.mark.parametrize(
    "setup", [pytest.param(name, marks=[needs_v2] * (name == "privileged")) for name in SETUPS]
)


@each_setup
@pytest.mark.parametrize("rollouts", [8, 7])
def test_first_ratio_is_one(setup, rollouts):
    env = Noise(reuse=True, **SPACES.get(setup, {}))
    agent = frozen_ppo(env, SETUPS[setup](env), rollouts=rollouts, **SCALERS)
    trainer(env, agent, 3 * rollouts).train()
    assert len(agent.steps) == 6


@each_setup
def test_trains(setup):
    env = Noise(**SPACES.get(setup, {}))
    agent = ppo(env, SETUPS[setup](env), entropy_loss_scale=0.01, value_clip=0, **SCALERS)
    train_and_expect_change(env, agent, 8)


def test_trains_on_one_transition_at_a_time():
    env = Noise(num_envs=1)
    models = {"policy": policy(env, length=1), "value": value(env, length=1)}
    train_and_expect_change(env, ppo(env, models, rollouts=1, **SCALERS), 8)


@ours_and_stock("ppo", faulty=[2])
@pytest.mark.parametrize("bootstrap", [False, True])
@pytest.mark.parametrize("way", WAYS_TO_RESET)
def test_returns_end_with_the_episode(kind, way, bootstrap):
    env, discount, decay = Logged(WAYS_TO_RESET[way]()), 0.9, 0.8
    settings = {"discount_factor": discount, "gae_lambda": decay, "time_limit_bootstrap": bootstrap}
    agent = ppo(env, memoryless(env), kind, rollouts=9, **FROZEN, **settings)
    trainer(env, agent, 9).train()

    values = agent.value.head(torch.cat([env.logged("observations"), env.last[None]])).detach()
    at_limit = agent.value.head(agent.value.at_the_ends(env)).detach()
    rewards, terminated, truncated = map(env.logged, ("rewards", "terminated", "truncated"))
    assert (terminated & truncated).any()
    expected = torch.zeros_like(rewards)
    for row in range(env.num_envs):
        later = values[-1, row]  # the return that follows, for a step that ends nothing
        for step in reversed(range(9)):
            if terminated[step, row] or truncated[step, row]:
                later = at_limit[step, row] * (bootstrap and not terminated[step, row])
            else:
                later = decay * later + (1 - decay) * values[step + 1, row]
            later = expected[step, row] = rewards[step, row] + discount * later
    torch.testing.assert_close(agent.memory.get_tensor_by_name("returns"), expected)


@ours_and_stock("ppo")
def test_the_environments_rewards_are_left_alone(kind):
    env = Logged(Noise(termination=0, truncation=1))
    trainer(env, ppo(env, kind=kind, time_limit_bootstrap=True), 1).train()
    assert torch.equal(env.rewards, env.logged("rewards")[0])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"entropy_loss_scale": 0.1, "value_clip": 0, "ratio_clip": 0.01, "grad_norm_clip": 0},
        {"kl_threshold": 0.02, "value_loss_scale": 0.3, "gae_lambda": 0.5, "discount_factor": 0.7},
        {"value_clip": 0.01} | ({"clip_predicted_values": True} if V1 else {}),
        {
            "learning_rate_scheduler": torch.optim.lr_scheduler.ExponentialLR,
            "learning_rate_scheduler_kwargs": {"gamma": 0.5},
        },
        {name: SCALERS[name] for name in SCALERS if name.startswith("value")},
    ],
)
def test_update_and_its_tags_equal_skrls_where_that_is_right(settings):
    """No memory, no truncation and no scaled observations. One minibatch, so in any order."""
    common = {"learning_rate_scheduler": KLAdaptiveLR, "rewards_shaper": lambda r, *_: 2 * r}
    results = []
    for kind in (PPO_RNN, stock("ppo")):
        torch.manual_seed(0)
        env = Noise(truncation=0)
        agent = ppo(
            env, memoryless(env), kind, mini_batches=1, learning_rate=0.01, **common | settings
        )
        trainer(env, agent, 8).train()
        logged = agent.tracking_data.items()
        tags = {tag: data for tag, data in logged if "Stats" not in tag and tag not in OWN_TAGS}
        if "kl_threshold" in settings:  # skrl counts the steps that it skipped into its means
            tags = dict.fromkeys(tags, 0)
        results.append([weights(agent.policy), weights(agent.value), tags])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_padding_reaches_no_gradient_or_statistic():
    results = []
    for length in (5, 8):
        torch.manual_seed(0)
        env = Noise()
        models = {"policy": policy(env, length=length), "value": value(env, length=length)}
        agent = ppo(env, models, rollouts=5, mini_batches=1, entropy_loss_scale=0.1, **FROZEN)
        with (
            pytest.warns(match="end with the rollout") if length == 8 else contextlib.nullcontext()
        ):
            trainer(env, agent, 5).train()
        losses = {tag: data for tag, data in agent.tracking_data.items() if "Loss" in tag}
        results.append([losses, [p.grad for p in agent.optimizer.param_groups[0]["params"]]])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


def test_a_run_that_stops_inside_a_rollout_still_replays():
    env = Noise()
    agent = frozen_ppo(env)
    runner = trainer(env, agent, 5)
    for run in (runner.train, runner.eval, runner.train, runner.train, runner.train, runner.train):
        run()
    assert len(agent.steps) == 6


@pytest.mark.skipif(not V1, reason="skrl 2's PPO has neither key")
def test_random_steps_and_a_late_start():
    env = Logged(Noise(action_space=gymnasium.spaces.Box(3, 4, (2,))))
    agent = frozen_ppo(env, random_timesteps=12, learning_starts=10)
    trainer(env, agent, 16).train()
    inside = ((env.logged("actions") - 3.5).abs() <= 0.5).flatten(1).all(1)
    assert (inside.tolist(), len(agent.steps)) == ([True] * 12 + [False] * 4, 2)


def test_mistakes_are_named_by_the_first_step():
    env = Noise()
    forgetful, unused = policy(env), policy(env)
    forgetful.compute = lambda inputs, role: gaussian(torch.zeros(4, 2), forgetful.log_std, {})
    unused.spare = fastrnn.GRU(3, 3)
    for models, cfg, message in (
        ({"policy": forgetful}, {}, "`compute` must return the outputs of `recur`"),
        ({"policy": unused}, {}, "new state for layer 'spare', found none"),
        ({"policy": policy(env, length=2)}, {}, "one sequence_length .*'policy': 2, 'value': 4"),
        ({}, {"memory_size": 9}, "memory_size=8 .* found memory_size=9"),
        ({"value": None}, {}, "found no value model"),
        ({"value": value(env, width=2)}, {}, r"values of shape \[4, 1\], found \[4, 2\]"),
    ):
        agent = ppo(env, {"policy": policy(env), "value": value(env)} | models, **cfg)
        with pytest.raises(ValueError, match=message):
            trainer(env, agent, 1).train()


def test_it_logs_how_far_the_policy_moved_and_how_well_the_values_fit():
    ratios, logged = [], collections.defaultdict(list)

    class Watched(PPO_RNN):
        def _losses(self, batch, settings):
            ratios.append(batch.log_ratio.detach().double().exp())
            return super()._losses(batch, settings)

        def track_data(self, tag, value):
            logged[tag].append(value)

    env = Noise()
    agent = ppo(
        env, kind=Watched, rollouts=8, learning_epochs=4, learning_rate=0.02, ratio_clip=0.1
    )
    trainer(env, agent, 8).train()
    ratio = torch.cat(ratios)
    values, returns = (agent.memory.tensors[name].double() for name in ("values", "returns"))
    expected = {
        "Policy / Clip fraction": ((ratio - 1).abs() > 0.1).double().mean(),
        "Policy / KL divergence": (ratio - 1 - ratio.log()).mean(),
        "Value / Explained variance": 1 - (returns - values).var() / returns.var(),
    }
    assert 0 < expected["Policy / Clip fraction"] < 1
    for tag, wanted in expected.items():
        assert logged[tag] == pytest.approx([float(wanted)], abs=1e-5), tag
