"""`PPO_RNN`. Where skrl's own agent has the fault that a test is about, the test shows that too."""

import gymnasium
import pytest
import torch
from skrl.agents.torch.ppo import PPO_RNN as Stock
from skrl.resources.schedulers.torch import KLAdaptiveLR
from skrl.trainers.torch import StepTrainer
from torch import nn

import fastrnn
from fastrnn.skrl import PPO_RNN
from tests.oracle import by_episode
from tests.skrl.setups import (
    SCALERS,
    Categorical,
    Deterministic,
    Gaussian,
    Noise,
    SegmentLoop,
    Shared,
    make_agent,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore:skrl's own PPO_RNN")
and_stock = pytest.mark.parametrize(
    "kind",
    [
        pytest.param(PPO_RNN, id="ours"),
        pytest.param(
            Stock, id="stock", marks=pytest.mark.xfail(strict=True, raises=AssertionError)
        ),
    ],
)
FROZEN = {"learning_rate": 0.0, "learning_epochs": 1}


def living_through(model, env):
    """The model's result at every step, from torch's own layer called once for each episode."""
    layer = getattr(nn, model.rnn.mode)(3, 8, dtype=torch.float64)
    layer.load_state_dict(model.rnn.state_dict())
    done = env.logged("terminated") | env.logged("truncated")
    features, _ = by_episode(layer, env.logged("observations").double(), done=done)
    return model.head(features.float()).detach()


def frozen_agent(env, models=None, kind=PPO_RNN, **cfg):
    """Learns nothing, and skips its step wherever the ratio is not 1: `steps` counts the others."""
    agent = make_agent(env, models, kind, kl_threshold=1e-7, **FROZEN, **cfg)
    agent.steps = []
    agent.optimizer.register_step_post_hook(lambda *_: agent.steps.append(1))
    return agent


@and_stock
def test_training_sees_what_living_through_the_episode_did(kind):
    env = Noise()
    agent = make_agent(env, kind=kind, **FROZEN)
    replayed = []
    with agent.policy.head.register_forward_hook(lambda head, x, mean: replayed.append(mean)):
        trainer(env, agent, 24).train()

    observations = env.logged("observations").flatten(0, 1)
    expected = living_through(agent.policy, env).flatten(0, 1)
    assert sum("terminated" in inputs for inputs in agent.policy.calls) == 6
    for inputs, mean in zip(agent.policy.calls, replayed, strict=True):
        which = torch.cdist(inputs["observations"], observations, p=1).argmin(dim=1)
        torch.testing.assert_close(mean, expected[which])


@and_stock
def test_scalers_stand_still_until_the_update_is_over(kind):
    env = Noise()
    models = {"policy": Gaussian(env, cell=None), "value": Deterministic(env, cell=None)}
    agent = frozen_agent(env, models, kind, **SCALERS)
    trainer(env, agent, 16).train()
    assert len(agent.steps) == 4
    scaler = agent.checkpoint_modules["observation_preprocessor"]
    assert scaler.current_count == 1 + 16 * env.num_envs
    mean = env.logged("observations").sum((0, 1)) / scaler.current_count
    torch.testing.assert_close(scaler.running_mean.float(), mean.float())


SETUPS = {
    "separate": lambda env: {
        "policy": Gaussian(env, num_layers=2),
        "value": Deterministic(env, cell="gru", batch_first=True),
    },
    "shared": lambda env: dict.fromkeys(("policy", "value"), Shared(env)),
    "memoryless value": lambda env: {
        "policy": Gaussian(env),
        "value": Deterministic(env, cell=None),
    },
    "memoryless policy": lambda env: {
        "policy": Gaussian(env, cell=None),
        "value": Deterministic(env),
    },
    "privileged": lambda env: {
        "policy": Gaussian(env),
        "value": Deterministic(env, source="states"),
    },
    "categorical": lambda env: {"policy": Categorical(env), "value": Deterministic(env)},
    "segment loop": lambda env: {"policy": SegmentLoop(env), "value": Deterministic(env)},
}
SPACES = {
    "privileged": {"state_space": gymnasium.spaces.Box(0, 1e4, (2,))},
    "categorical": {"action_space": gymnasium.spaces.Discrete(3)},
}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("rollouts", [8, 7])
def test_first_ratio_is_one(setup, rollouts):
    env = Noise(reuse=True, **SPACES.get(setup, {}))
    agent = frozen_agent(env, SETUPS[setup](env), rollouts=rollouts, **SCALERS)
    trainer(env, agent, 3 * rollouts).train()
    assert len(agent.steps) == 6


@pytest.mark.parametrize("bootstrap", [False, True])
@and_stock
def test_returns_end_with_the_episode(kind, bootstrap):
    env, discount, decay = Noise(), 0.9, 0.8
    models = {"policy": Gaussian(env), "value": Deterministic(env, cell=None)}
    settings = {"discount_factor": discount, "gae_lambda": decay, "time_limit_bootstrap": bootstrap}
    agent = make_agent(env, models, kind, **FROZEN, **settings)
    trainer(env, agent, 8).train()

    values = agent.value.head(torch.cat([env.logged("observations"), env.shown[None]])).detach()
    rewards, terminated, truncated = map(env.logged, ("rewards", "terminated", "truncated"))
    assert (terminated & truncated).any()
    expected = torch.zeros_like(rewards)
    for row in range(env.num_envs):
        later = values[-1, row]  # the return that follows, for a step that ends nothing
        for step in reversed(range(8)):
            if terminated[step, row] or truncated[step, row]:
                later = values[step, row] * (bootstrap and not terminated[step, row])
            else:
                later = decay * later + (1 - decay) * values[step + 1, row]
            later = expected[step, row] = rewards[step, row] + discount * later
    torch.testing.assert_close(agent.memory.get_tensor_by_name("returns"), expected)


def test_a_recurrent_value_model_lives_through_its_episodes():
    env = Noise()
    agent = make_agent(env, **FROZEN)
    trainer(env, agent, 16).train()
    found = agent.memory.get_tensor_by_name("values")
    torch.testing.assert_close(found, living_through(agent.value, env)[8:])


@pytest.mark.parametrize(
    "settings",
    [{}, {"entropy_loss_scale": 0.1, "value_clip": 0, "ratio_clip": 0.01, "grad_norm_clip": 0}],
)
def test_update_equals_skrls_where_that_is_right(settings):
    """No memory, no truncation and no scaler. One minibatch, so that order does not matter."""
    weights = []
    for kind in (PPO_RNN, Stock):
        torch.manual_seed(0)
        env = Noise(truncation=0)
        models = {"policy": Gaussian(env, cell=None), "value": Deterministic(env, cell=None)}
        settings |= {"learning_rate_scheduler": KLAdaptiveLR, "rewards_shaper": lambda r, *_: 2 * r}
        agent = make_agent(env, models, kind, mini_batches=1, learning_rate=0.01, **settings)
        trainer(env, agent, 8).train()
        weights.append([agent.policy.state_dict(), agent.value.state_dict()])
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)


def test_padding_reaches_no_gradient():
    gradients = []
    for length in (5, 8):
        torch.manual_seed(0)
        env = Noise()
        models = {
            "policy": Gaussian(env, length=length),
            "value": Deterministic(env, length=length),
        }
        agent = make_agent(
            env, models, rollouts=5, mini_batches=1, entropy_loss_scale=0.1, **FROZEN
        )
        if length == 8:
            with pytest.warns(UserWarning, match="sequences end with the rollout"):
                trainer(env, agent, 5).train()
        else:
            trainer(env, agent, 5).train()
        gradients.append([p.grad for p in agent.optimizer.param_groups[0]["params"]])
    torch.testing.assert_close(*gradients)


def test_step_and_sequential_trainers_take_the_same_actions():
    actions = []
    for stepped in (False, True):
        torch.manual_seed(0)
        env = Noise()
        agent = make_agent(env)
        if stepped:
            stepper = trainer(env, agent, 20, StepTrainer)
            for _ in range(20):
                stepper.train()
        else:
            trainer(env, agent, 20).train()
        actions.append(env.logged("actions"))
    torch.testing.assert_close(*actions, rtol=0, atol=0)


@pytest.mark.parametrize("with_value", [False, True])
def test_evaluation_remembers_and_does_not_train(with_value):
    env = Noise()
    models = {"policy": Gaussian(env)} | ({"value": Deterministic(env)} if with_value else {})
    trainer(env, make_agent(env, models), 20).eval()
    torch.testing.assert_close(env.logged("actions"), living_through(models["policy"], env))


def test_act_alone_advances_and_reset_states_forgets():
    agent = make_agent(Noise())
    agent.init()

    def act(rows=4):
        with torch.inference_mode():
            return agent.act(torch.ones(rows, 3), None, timestep=0, timesteps=0)[1]["mean_actions"]

    first, second, third = act(), act(), act()
    assert not torch.allclose(first, second)
    agent.reset_states()
    act(), act()
    agent.reset_states(torch.tensor([0, 1, 0, 0]))
    torch.testing.assert_close(act(), torch.stack([third[0], first[1], third[2], third[3]]))
    torch.testing.assert_close(act(rows=2), first[:2])
    with pytest.raises(ValueError, match=r"done of shape \[2\] or \[2, 1\], found \[4\]"):
        agent.reset_states(torch.zeros(4))


def test_a_run_that_stops_inside_a_rollout_still_replays():
    env = Noise()
    agent = frozen_agent(env)
    runner = trainer(env, agent, 5)
    for run in (runner.train, runner.eval, runner.train, runner.train, runner.train, runner.train):
        run()
    assert len(agent.steps) == 6


@pytest.mark.parametrize(("saver", "loader"), [(PPO_RNN, Stock), (Stock, PPO_RNN)])
def test_checkpoints_pass_to_and_from_skrls_agent(tmp_path, saver, loader):
    env = Noise()
    trained, fresh = (make_agent(env, kind=kind, **SCALERS) for kind in (saver, loader))
    trainer(env, trained, 8).train()
    trained.save(str(tmp_path / "agent.pt"))
    fresh.load(str(tmp_path / "agent.pt"))
    for name in ("policy", "value", "observation_preprocessor", "value_preprocessor"):
        found, expected = (
            agent.checkpoint_modules[name].state_dict() for agent in (fresh, trained)
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_mixed_precision_keeps_float32_states():
    env = Noise()
    agent = make_agent(env, mixed_precision=True)
    before = agent.policy.rnn.weight_hh_l0.clone()
    trainer(env, agent, 16).train()
    assert agent.policy.calls[-1]["rnn"][0].dtype == torch.float32
    assert 0 < (agent.policy.rnn.weight_hh_l0 - before).abs().max() < 1


def test_mistakes_are_named_at_the_first_step():
    env = Noise()
    forgetful, unused = Gaussian(env), Gaussian(env)
    forgetful.compute = lambda inputs, role: (torch.zeros(4, 2), {"log_std": forgetful.log_std})
    unused.spare = fastrnn.GRU(3, 3)
    for models, cfg, message in (
        ({"policy": forgetful}, {}, "`compute` must return the outputs of `recur`"),
        ({"policy": unused}, {}, "new state for layer 'spare', found none"),
        ({"policy": Gaussian(env, length=2)}, {}, "one sequence_length .*'policy': 2, 'value': 4"),
        ({"policy": Gaussian(env)}, {"memory_size": 9}, "memory_size=8 .* found memory_size=9"),
        ({"policy": Gaussian(env), "value": None}, {}, "found no value model"),
    ):
        agent = make_agent(env, {"value": Deterministic(env)} | models, **cfg)
        with pytest.raises(ValueError, match=message):
            trainer(env, agent, 1).train()
