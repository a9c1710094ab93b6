"""From a configuration to training and to Isaac Lab's play loop."""

import copy
import gc
import weakref

import pytest
import torch
from gymnasium import spaces
from skrl.utils.runner.torch import Runner as StockRunner
from torch import nn
from torch.nn.functional import elu
from torch.utils._python_dispatch import TorchDispatchMode

import fastrnn
from fastrnn.skrl import PPO_RNN, SAC_RNN, Runner, wrap_env
from fastrnn.skrl._models import calls
from fastrnn.skrl._models.shared import for_both_heads
from tests.oracle import by_episode
from tests.skrl.environments import Corridor
from tests.skrl.lab import (
    CAMERA,
    ddpg,
    lab,
    network,
    play,
    ppo,
    sac,
    slow_but,
    td3,
    trains_every_weight,
)
from tests.skrl.setups import weights
from tests.skrl.versions import OBSERVATIONS, act, evaluating, needs_v2

PPO = {"timesteps": 160, "learning_rate": 1e-2, "discount_factor": 0.5, "learning_epochs": 4}
SAC = {"timesteps": 200, "learning_rate": 2e-2, "discount_factor": 0.5, "polyak": 0.1}
DETERMINISTIC = {"timesteps": 300, "learning_rate": 1e-2}
LEARNERS = {
    "shared ppo": lambda: ppo(**PPO),
    "separate ppo": lambda: ppo(network("[gru: 8]"), network("[gru: 6]"), **PPO),
    "sac": lambda: sac(**SAC),
    "td3": lambda: td3(**SAC | DETERMINISTIC, burn_in=2),
    "ddpg": lambda: ddpg(**SAC | DETERMINISTIC),
}


def score(rewards):
    """The mean of the steps that pay."""
    return rewards[rewards != 0].mean().item()


@pytest.mark.parametrize("name", slow_but(LEARNERS, "shared ppo"))
def test_learns_to_remember_and_plays_the_same_from_its_checkpoint(name, tmp_path):
    trained = Runner(lab(64), LEARNERS[name]())
    trained.run()
    trained.agent.save(str(tmp_path / "agent.pt"))
    evaluating(trained.agent)
    for rows in (1, 50):
        env = lab(rows)
        loaded = Runner(env, LEARNERS[name]())
        loaded.agent.load(str(tmp_path / "agent.pt"))
        observations, actions, rewards, done = play(loaded, env, 60)
        assert score(rewards) > 0.7

        for step in range(60):  # the agent that trained, told of each episode's end
            drawn, outputs = act(trained.agent, observations[step])
            assert outputs.get("mean_actions", drawn).equal(actions[step])
            trained.agent.reset_states(done[step])


def test_the_task_needs_memory():
    env = lab(64)
    runner = Runner(env, ppo(network("[8, 8]"), **PPO))
    runner.run()
    assert score(play(runner, env, 60)[2]) < 0.1


def test_a_checkpoint_of_4096_environments_plays_on_fewer(tmp_path):
    trained = Runner(lab(4096), ppo(timesteps=2, rollouts=2))
    trained.run()
    trained.agent.save(str(tmp_path / "agent.pt"))
    for rows in (1, 50):
        env = lab(rows)
        loaded = Runner(env, ppo(rollouts=2))
        loaded.agent.load(str(tmp_path / "agent.pt"))
        torch.testing.assert_close(weights(loaded.agent.policy), weights(trained.agent.policy))
        assert play(loaded, env, 3)[1].shape == (3, rows, 1)


def oracle(layer, x, done):
    sizes = layer.input_size, layer.hidden_size, layer.num_layers
    stock = getattr(nn, layer.mode)(*sizes, dtype=torch.float64)
    stock.load_state_dict(layer.state_dict())
    return by_episode(stock, x.double(), done=done)[0].float()


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("separate", [False, True])
def test_play_keeps_the_state_through_an_episode_and_no_longer(rows, separate):
    trunk = network("[5, lstm: [4, 2], gru: 3]", name="first")
    source = "concatenate([first, OBSERVATIONS])"
    trunk += network("[gru: 6, 7]", source, activations=["tanh", None], name="second")
    trunk += network("[]", "concatenate([second, first])")
    env = lab(rows)
    runner = Runner(env, ppo(trunk, network("[4]") if separate else None, state_preprocessor=None))
    observations, actions, _, done = play(runner, env, 20)

    model = runner.agent.policy
    a, b, head, *_ = (m for m in model.modules() if isinstance(m, nn.Linear))
    lstm, gru, last = (m for m in model.modules() if isinstance(m, nn.RNNBase))
    first = oracle(gru, oracle(lstm, elu(a(observations)), done), done)
    second = b(oracle(last, torch.cat([first, observations], dim=-1), done).tanh())
    torch.testing.assert_close(actions, head(torch.cat([second, first], dim=-1)))
    assert [tuple(size) for size in model.get_specification()["rnn"]["sizes"]] == [
        (layers, rows, hidden) for layers, hidden in [(2, 4), (2, 4), (1, 3), (1, 6)]
    ]


def test_a_reset_that_restarts_the_environment_restarts_the_state():
    env = wrap_env(Corridor(row=9), verbose=False)
    runner = Runner(env, ppo())
    first = play(runner, env, 3)[1]
    env.unwrapped.episode = -1
    assert play(runner, env, 3)[1].equal(first)


def test_a_reset_that_does_nothing_keeps_the_state():
    whole, halves = (Runner(env, ppo()) for env in (lab(), lab()))
    parts = [play(halves, halves.trainer.env, 3)[1] for _ in range(2)]
    assert torch.cat(parts).equal(play(whole, whole.trainer.env, 6)[1])


@pytest.mark.parametrize("cfg", [ppo, sac])
@pytest.mark.parametrize("rows", [1, 4])
def test_training_resumes_after_play(cfg, rows):
    env = lab(rows)
    runner = Runner(env, cfg())
    for _ in range(2):
        play(runner, env, 5)
        assert trains_every_weight(runner)


@pytest.mark.parametrize("cfg", [ppo, sac])
def test_hearing_of_episode_ends_changes_nothing_in_training(cfg):
    results = []
    for hears in (True, False):
        env = lab()
        runner = Runner(env, cfg(timesteps=16))
        if not hears:
            del env.step, env.reset
        runner.run()
        results.append([weights(runner.agent.policy), runner.agent.memory.tensors["truncated"]])
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def test_play_reads_nothing_from_the_device():
    env = lab()
    runner = Runner(env, ppo())
    with Operations() as seen:
        play(runner, env, 8)
    assert "where" in seen.names
    assert not {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "index"} & set(seen.names)


def test_the_environment_does_not_keep_an_agent_alive():
    env = lab()
    agent = weakref.ref(Runner(env, ppo()).agent)
    gc.collect()
    assert agent() is None
    env.reset()
    env.step(torch.zeros(4, 1))


def test_a_configuration_with_no_recurrent_layer_is_skrls():
    results = []
    for kind in (StockRunner, Runner):
        env = lab()
        runner = kind(env, ppo(network("[8, 8]", name="lstm")))
        runner.run()
        results.append((type(runner.agent), weights(runner.agent.policy), "step" in vars(env)))
    assert results[0][::2] == results[1][::2]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)


IMAGE = 'permute(OBSERVATIONS["camera"], (0, 3, 1, 2))'
JOINED = network("[gru: 4]", 'concatenate([image, OBSERVATIONS["joint-velocities"]])')
TRAINS = {
    "straight after a convolution": (
        {"trunk": network("[conv2d: [2, 8, 4], lstm: 4]", IMAGE)},
        {"observations": CAMERA},
    ),
    "between an image and a concatenation": (
        {"trunk": network("[conv2d: [2, 8, 4], flatten, gru: 4]", IMAGE, name="image") + JOINED},
        {"observations": CAMERA},
    ),
    "categorical": ({"policy": "CategoricalMixin"}, {"actions": spaces.Discrete(2)}),
    "multi-categorical": (
        {"policy": "MultiCategoricalMixin"},
        {"actions": spaces.MultiDiscrete([2, 3])},
    ),
    "multivariate": ({"policy": "MultivariateGaussianMixin"}, {}),
    "squashed": ({"policy": "SquashedGaussianMixin", "value": network("[4]")}, {}),
    "projected": ({"trunk": network("[lstm: {hidden_size: 6, proj_size: 3, bias: False}]")}, {}),
    "a recurrent value alone": ({"trunk": network("[4]"), "value": network("[gru: 4]")}, {}),
    "PPO_RNN with no recurrent layer": ({"trunk": network("[4]"), "class": "PPO_RNN"}, {}),
    "sequences that do not divide the rollout": ({"sequence_length": 3}, {}),
}


@pytest.mark.parametrize("name", TRAINS)
def test_trains(name):
    cfg, environment = TRAINS[name]
    runner = Runner(lab(**environment), ppo(**cfg))
    assert isinstance(runner.agent, PPO_RNN)
    assert trains_every_weight(runner)


@needs_v2
@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_critics_train_on_the_privileged_state(kind):
    scalers = dict.fromkeys(
        ("observation_preprocessor", "state_preprocessor"), "RunningStandardScaler"
    )
    cfg = ppo(value=network("[gru: 4]", "STATES"), **scalers) if kind == "ppo" else sac(**scalers)
    role = "value" if kind == "ppo" else "critic_1"
    cfg["models"][role]["network"][0]["input"] = "STATES"
    env = lab(privileged=True)
    runner = Runner(env, cfg)
    assert trains_every_weight(runner)
    modules = runner.agent.models[role].modules()
    assert [m.input_size for m in modules if isinstance(m, fastrnn.GRU)] == [2]
    assert play(runner, env, 2)[1].isfinite().all()


def test_defaults_and_keywords_reach_the_agent():
    assert Runner(lab(), ppo(rollouts=12)).agent.policy.sequence_length == 12
    cfg = sac(**{"class": "sac_rnn"}, time_limit_bootstrap=False)
    del cfg["agent"]["sequence_length"]
    agent = Runner(lab(), cfg).agent
    assert (type(agent), agent.policy.sequence_length) == (SAC_RNN, 16)
    assert agent._time_limit_bootstrap is False
    with pytest.raises(ValueError, match="cuda_graph"):
        Runner(lab(), ppo(cuda_graph="sometimes"))


def test_the_callers_configuration_is_left_alone():
    cfg = ppo(learning_rate="1e-3")
    before = copy.deepcopy(cfg)
    Runner(lab(), cfg)
    assert cfg == before


@pytest.mark.parametrize(
    ("space", "limit", "low", "high"),
    [(None, {}, -1, 1), (None, {"action_limit": 3}, -3, 3), (spaces.Box(2, 4, (1,)), {}, 2, 4)],
)
def test_a_squashed_policy_fills_its_bounds(space, limit, low, high):
    cfg = sac()
    cfg["models"]["policy"] |= {"initial_log_std": 2.0, **limit}
    actions = act(Runner(lab(200, actions=space), cfg).agent, torch.zeros(200, 3))[0]
    assert (actions.min().item(), actions.max().item()) == pytest.approx((low, high), abs=1e-3)


@pytest.fixture
def shared():
    """A shared model, its inputs, and a list that grows whenever its trunk runs."""
    model, runs = Runner(lab(), ppo()).agent.policy, []
    model.net_lstm_1.register_forward_hook(lambda *_: runs.append(1))
    states = [torch.randn(1, 4, 8), torch.randn(1, 4, 8)]
    return model, {OBSERVATIONS: torch.randn(4, 3), "rnn": states}, runs


def test_a_shared_trunk_runs_once_for_both_roles(shared):
    model, inputs, runs = shared
    alone = calls.act(model, inputs, "value")
    inputs |= for_both_heads(model, model)
    calls.act(model, inputs | {"taken_actions": torch.zeros(4, 1)}, "policy")
    torch.testing.assert_close(calls.act(model, inputs, "value"), alone)
    assert len(runs) == 2


def test_a_shared_trunk_runs_once_in_training():
    runner, runs = Runner(lab(), ppo(timesteps=8, mini_batches=2)), []
    runner.run()
    runner.agent.policy.net_lstm_1.register_forward_hook(lambda *_: runs.append(1))
    runner.run()
    assert len(runs) == 8 + 1 + 2 * 2  # the steps, the last value, and the minibatches


def descend(model, **options):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.Adam(model.parameters(), lr=0.1, **options).step()


CHANGES = {
    "other observations": lambda _, inputs: inputs.update({OBSERVATIONS: torch.randn(4, 3)}),
    "the same buffer, refilled": lambda _, inputs: inputs[OBSERVATIONS].normal_(),
    "a state zeroed in place": lambda _, inputs: inputs["rnn"][1].zero_(),
    "another state": lambda _, inputs: inputs["rnn"].reverse(),
    "an optimiser's step": lambda model, _: descend(model),
    "a fused optimiser's step": lambda model, _: descend(model, fused=True),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_shared_trunk_is_never_stale(shared, name, inference):
    model, inputs, _ = shared
    with torch.inference_mode(inference):
        inputs = copy.deepcopy(inputs)
        calls.act(model, inputs, "policy")
        CHANGES[name](model, inputs)
        found = calls.act(model, inputs, "value")[0]
        assert found.equal(calls.act(model, copy.deepcopy(inputs), "value")[0])


def test_a_trunk_made_without_gradients_is_not_trained_on(shared):
    model, inputs, _ = shared
    with torch.no_grad():
        calls.act(model, inputs, "policy")
    calls.act(model, inputs, "value")[0].sum().backward()
    assert model.net_lstm_1.weight_hh_l0.grad.any()
