from unittest import mock

import gymnasium
import pytest
import torch

from fastrnn.skrl import SAC_RNN, SquashedGaussianMixin
from tests.skrl.environments import Logged, Noise
from tests.skrl.sample_models import ByHand, Certain, critics, policy, value
from tests.skrl.setups import sac, scaler, train_and_expect_change, trainer, weights
from tests.skrl.versions import OBSERVATIONS, needs_v2, ours_and_stock, stock

SETUPS = {
    "alike": lambda env, **o: {"policy": policy(env, **o)} | critics(env, **o),
    "by hand": lambda env, **o: (
        {"policy": policy(env, ByHand, **o)} | critics(env, base=ByHand, **o)
    ),
    "unlike": lambda env, **o: (
        {"policy": policy(env, num_layers=2, **o)} | critics(env, cell="gru", hidden=5, **o)
    ),
    "memoryless critics": lambda env, **o: {"policy": policy(env, **o)} | critics(env, cell=None),
    "memoryless policy": lambda env, **o: {"policy": policy(env, cell=None)} | critics(env, **o),
}


def run(env, agent, timesteps):
    runner = trainer(env, agent, timesteps)
    for model in agent.models.values():
        model.calls.clear()  # of the checks at start-up
    runner.train()


def assert_features_are_lived(env, agent):
    for role, model in agent.models.items():
        expected = model.living_through(env).flatten(0, 1)
        assert model.calls
        for inputs, features in model.calls:
            where = env.find(inputs[OBSERVATIONS])
            # A hand-written model gets the last step over again, to fill a sequence.
            fills = where == where.roll(1)
            fills[:: getattr(model, "length", 1)] = False
            torch.testing.assert_close(features[~fills], expected[where][~fills], msg=role)


@ours_and_stock("sac")
@pytest.mark.parametrize("setup", ["alike", "by hand"])
def test_every_network_sees_what_living_through_the_episode_would(kind, setup):
    env = Logged(Noise())
    agent = sac(env, SETUPS[setup](env), kind, memory_size=14, learning_rate=0.0)
    run(env, agent, 40)  # the ring wraps twice
    assert_features_are_lived(env, agent)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(
    ("length", "memory_size"),
    [(1, 2), (2, 5), (4, 8), pytest.param(16, 35, marks=pytest.mark.slow)],
)
def test_the_same_for_any_models_and_length(setup, length, memory_size):
    env = Logged(Noise(reuse=True))
    models = SETUPS[setup](env, length=length)
    agent = sac(env, models, memory_size=memory_size, learning_rate=0.0, random_timesteps=5)
    run(env, agent, 3 * memory_size + 9)
    assert_features_are_lived(env, agent)


@ours_and_stock("sac", raises=ValueError)
def test_critics_of_another_cell_and_size(kind):
    env = Noise()
    train_and_expect_change(env, sac(env, SETUPS["unlike"](env), kind), 12)


@needs_v2
def test_critics_on_privileged_state_with_a_squashed_policy():
    env = Noise(state_space=gymnasium.spaces.Box(0, 1e4, (2,)))
    models = {"policy": policy(env, mixin=SquashedGaussianMixin)} | critics(env, privileged=True)
    train_and_expect_change(
        env, sac(env, models, **scaler("observation", 3), **scaler("state", 2)), 12
    )


@ours_and_stock("sac", raises=Exception)
@pytest.mark.parametrize("cfg", [{"learning_starts": 0}, {"random_timesteps": 6}], ids=str)
def test_any_start(kind, cfg):
    env = Noise()
    train_and_expect_change(env, sac(env, kind=kind, **cfg), 12)


def test_random_steps_are_random_and_training_waits_for_a_window():
    env = Logged(Noise(action_space=gymnasium.spaces.Box(3, 4, (2,))))
    agent, steps = sac(env, random_timesteps=3, learning_starts=0), []
    agent.critic_optimizer.register_step_post_hook(lambda *_: steps.append(len(env.log)))
    run(env, agent, 6)
    inside = ((env.logged("actions") - 3.5).abs() <= 0.5).flatten(1).all(1)
    assert (inside.tolist(), steps) == ([True] * 3 + [False] * 3, [5, 6])


def in_the_loss(env, critic):
    """Where the rows of each call that trains the critic lie in the log."""
    return [
        env.find(inputs[OBSERVATIONS])
        for inputs, _ in critic.calls
        if inputs.get("learning") and not inputs["taken_actions"].requires_grad
    ]


def marking_calls_that_learn(critic):
    compute = critic.compute
    critic.compute = lambda inputs, role: compute(
        inputs | {"learning": torch.is_grad_enabled()}, role
    )


@ours_and_stock("sac")
def test_a_window_never_crosses_the_write_position(kind):
    env = Logged(Noise())
    agent = sac(env, kind=kind, memory_size=10, batch_size=16)
    marking_calls_that_learn(agent.critic_1)
    run(env, agent, 30)
    windows = torch.cat(in_the_loss(env, agent.critic_1)).view(-1, 4)
    assert (windows.diff() == env.num_envs).all()


@pytest.mark.parametrize("length", [pytest.param(1, marks=pytest.mark.slow), 2, 16])
def test_every_transition_reaches_the_critics_loss(length):
    env = Logged(Noise(num_envs=2))
    agent = sac(
        env, SETUPS["alike"](env, length=length), memory_size=33, batch_size=300, learning_starts=0
    )
    marking_calls_that_learn(agent.critic_1)
    run(env, agent, 65)
    # The last one has no successor yet.
    assert torch.cat(in_the_loss(env, agent.critic_1)).unique().tolist() == list(range(64 * 2))


@ours_and_stock("sac", faulty=[2])
def test_sampling_never_permutes_the_memory(kind):
    env = Noise()
    with mock.patch.object(torch, "randperm", wraps=torch.randperm) as permutations:
        run(env, sac(env, kind=kind), 12)
    assert not permutations.called


class Still(Noise):
    """Every transition is the same, so it does not matter which are sampled."""

    def step(self, actions):
        never = torch.zeros(self.num_envs, 1, dtype=torch.bool)
        return self.shown, torch.ones(self.num_envs, 1), never, never, {}

    def reset(self):
        return self.shown.fill_(0.5), {}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"grad_norm_clip": 0.01, "polyak": 0.3, "target_entropy": 1.5, "discount_factor": 0.5},
        {"learn_entropy": False, "rewards_shaper": lambda rewards, *_: 3 * rewards},
        {
            "learning_rate_scheduler": torch.optim.lr_scheduler.ExponentialLR,
            "learning_rate_scheduler_kwargs": {"gamma": 0.5},
        },
    ],
)
def test_update_and_its_tags_equal_skrls_where_that_is_right(tmp_path, settings):
    experiment = {"directory": str(tmp_path), "write_interval": 99, "checkpoint_interval": 0}
    cfg = {
        "learning_starts": 3,
        "gradient_steps": 5,
        "learning_rate": 0.02,
        "experiment": experiment,
    }
    results = []
    for kind in (SAC_RNN, stock("sac")):
        torch.manual_seed(0)
        env = Still()
        models = {"policy": Certain(env, 2, None, length=1)} | critics(env, cell=None)
        agent = sac(env, models, kind, **cfg | settings)
        run(env, agent, 4)
        tags = {tag: data for tag, data in agent.tracking_data.items() if "Stats" not in tag}
        results.append([tags, {role: weights(model) for role, model in models.items()}])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_replay_outlives_an_evaluation_and_a_new_trainer():
    env = Logged(Noise())
    agent = sac(env, learning_rate=0.0, learning_starts=0, batch_size=32)
    run(env, agent, 10)
    trainer(Noise(num_envs=7), agent, 3).eval()
    env.log[-1]["truncated"].fill_(True)  # the next run starts new episodes
    run(env, agent, 10)
    assert len(agent.memory) == 20 * env.num_envs
    assert_features_are_lived(env, agent)


def test_mistakes_are_named_by_the_first_step():
    env = Noise()
    for models, cfg, message in (
        (
            critics(env, width=2),
            {},
            r"one value a row from critic_1, found \[2\]",
        ),
        (
            {"critic_1": value(env, actions=True, clip_actions=True)},
            {},
            "clip_actions=False on the critic_1",
        ),
        ({"target_critic_1": None}, {}, r"found no \['target_critic_1'\]"),
        ({}, {"memory_size": 7}, "two sequences, 8, or more; .* memory_size=7"),
    ):
        agent = sac(env, SETUPS["alike"](env) | models, **cfg)
        with pytest.raises(ValueError, match=message):
            trainer(env, agent, 1).train()


def test_a_policy_and_critics_that_share_a_layer():
    env = Noise()
    models = SETUPS["alike"](env)
    models["critic_1"].rnn = models["policy"].rnn
    train_and_expect_change(env, sac(env, models), 12)


def test_a_frozen_policy_leaves_the_critics_to_learn():
    env = Noise()
    agent = sac(env)
    agent.policy.freeze_parameters(True)
    before = weights(agent.policy), weights(agent.critic_1)
    run(env, agent, 12)
    torch.testing.assert_close(weights(agent.policy), before[0], rtol=0, atol=0)
    assert not agent.critic_1.head.weight.equal(before[1]["head.weight"])


def test_a_demonstration_that_lacks_something_is_refused_and_kept():
    env = Noise()
    agent = sac(env)
    runner = trainer(env, agent, 1)
    agent.memory.add_samples(rewards=torch.ones(4, 1))
    with pytest.raises(ValueError, match=r"found 4 transitions whose .*'actions'\] are missing"):
        runner.train()
    assert len(agent.memory) == 4
