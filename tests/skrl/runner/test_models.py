"""What YAML's layers and classes compute, against plain torch, and copies of the models."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from skrl.agents.torch.ppo import PPO
from torch import nn
from torch.nn.functional import layer_norm, silu

import fastrnn
from fastrnn.skrl import PPO_RNN, Runner, export_policy, wrap_env
from fastrnn.skrl._models import calls
from tests.oracle import by_episode
from tests.processes import python
from tests.skrl.lab import CAMERA, lab, network, play, ppo, sac, td3, trains_every_weight
from tests.skrl.setups import weights
from tests.skrl.versions import OBSERVATIONS, act


def parts(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


def played(trunk, **agent):
    """The agent, its observations, actions and episode ends. Its norms are not neutral."""
    env = lab()
    runner = Runner(env, ppo(trunk, state_preprocessor=None, **agent))
    for norm in parts(runner.agent.policy, nn.LayerNorm):
        for weight in norm.parameters():
            nn.init.normal_(weight)
    observations, actions, _, done = play(runner, env, 10)
    return runner.agent, observations, actions, done


def normed(x, norm, eps=1e-5):
    return layer_norm(x, x.shape[-1:], norm.weight, norm.bias, eps)


@pytest.mark.parametrize(("name", "kind"), [("PPO", PPO), ("PPO_RNN", PPO_RNN)])
def test_norm_and_silu_with_no_recurrent_layer(name, kind):
    trunk = network("[5, layer_norm, 4, 6]", activations="silu")
    agent, observations, actions, _ = played(trunk, **{"class": name})
    (norm,), (a, b, c, head, _) = parts(agent.policy, nn.LayerNorm), parts(agent.policy, nn.Linear)
    assert type(agent) is kind
    torch.testing.assert_close(actions, head(silu(c(silu(b(normed(silu(a(observations)), norm)))))))


def test_silu_alone_is_not_left_out():
    agent, observations, actions, _ = played(network("[5]", activations="SiLU"))
    dense, head, _ = parts(agent.policy, nn.Linear)
    torch.testing.assert_close(actions, head(silu(dense(observations))))


@pytest.mark.parametrize(("given", "nonlinearity"), [("4", "tanh"), ("ReLU", "relu")])
def test_norms_around_an_rnn(given, nonlinearity):
    rnn = given if given.isdigit() else f"{{hidden_size: 4, nonlinearity: {given}}}"
    layers = f"[5, layer_norm: {{eps: 0.1}}, rnn: {rnn}, Layer_Norm]"
    trunk = network(layers, activations=[None, "silu", "silu", None])
    agent, observations, actions, done = played(trunk)
    (first, last), (dense, head, _) = (parts(agent.policy, x) for x in (nn.LayerNorm, nn.Linear))
    stock = nn.RNN(5, 4, nonlinearity=nonlinearity, dtype=torch.float64)
    stock.load_state_dict(parts(agent.policy, fastrnn.RNN)[0].state_dict())
    features = by_episode(stock, silu(normed(dense(observations), first, 0.1)).double(), done=done)
    expected = head(normed(silu(features[0].float()), last))
    torch.testing.assert_close(actions, expected, rtol=1e-4, atol=1e-4)


def test_a_norm_covers_a_whole_image():
    source = 'permute(OBSERVATIONS["camera"], (0, 3, 1, 2))'
    trunk = network("[conv2d: [2, 8, 4], layer_norm, flatten, gru: 4]", source, "silu")
    runner = Runner(lab(observations=CAMERA), ppo(trunk, timesteps=8))
    assert parts(runner.agent.policy, nn.LayerNorm)[0].normalized_shape == (2, 4, 4)
    assert trains_every_weight(runner)


def test_a_container_with_a_type_is_that_layer():
    typed = network("[6]", "mlp", None)[0] | {"type": "GRU", "num_layers": 2}
    mlp = network("[5]", name="mlp")
    policies = [
        Runner(lab(), ppo(mlp + last)).agent.policy
        for last in ([typed], network("[gru: [6, 2]]", "mlp"))
    ]
    (gru,) = parts(policies[0], fastrnn.GRU)
    assert (gru.input_size, gru.hidden_size, gru.num_layers) == (5, 6, 2)
    torch.testing.assert_close(*map(weights, policies), rtol=0, atol=0)


def test_the_unbuilt_network_of_a_shared_model_may_have_another_input():
    cfg = ppo(network("[lstm: 4]", 'OBSERVATIONS["joint-velocities"]'), timesteps=8)
    cfg["models"]["value"]["network"] = network("[lstm: 4]", "OBSERVATIONS")
    with pytest.warns(UserWarning, match=r"models\.value\.network differs .* ignored"):
        runner = Runner(lab(observations=CAMERA), cfg)
    assert trains_every_weight(runner)


BOUNDS = spaces.Box(np.float32([2, -0.1, -np.inf]), np.float32([4, 0.7, np.inf]))


def outputs_of(policy, bias):
    """When its last layer gives `bias`."""
    head = parts(policy, nn.Linear)[-1]
    head.weight.data.zero_()
    head.bias.data.copy_(torch.tensor(bias))
    inputs = {OBSERVATIONS: torch.randn(4, 3), "rnn": calls.zero_states(policy)}
    return calls.act(policy, inputs, "policy")


@pytest.mark.parametrize("x", [-1e4, -0.3, 0.0, 2.0, 1e4])
def test_a_deterministic_policy_fits_its_bounds(x):
    cfg = td3()
    cfg["models"]["policy"]["action_limit"] = 3
    agent = Runner(lab(actions=BOUNDS), cfg).agent
    actions, low, high = outputs_of(agent.policy, x)[0][0], [2, -0.1, -3], [4, 0.7, 3]
    expected = np.add(high, low) / 2 + np.subtract(high, low) / 2 * np.tanh(x)
    assert actions.tolist() == pytest.approx(expected, abs=1e-6)
    assert agent.action_space.contains(actions.detach().numpy())


def test_the_last_layer_can_give_the_deviations():
    cfg = sac(timesteps=12)
    cfg["models"]["policy"] |= {"state_dependent_std": True, "initial_log_std": -1}
    runner = Runner(lab(actions=spaces.Box(-1, 1, (2,))), cfg)
    assert trains_every_weight(runner)
    outputs = outputs_of(runner.agent.policy, [0.5, -2, 0.25, -3])[1]
    assert outputs["mean_actions"][0].tolist() == pytest.approx(np.tanh([0.5, -2]))
    deviations = runner.agent.policy.distribution().stddev
    assert deviations[0].tolist() == pytest.approx(np.exp([-0.75, -4]))


class Choices(gymnasium.Env):
    """Shows float64 numbers, as MuJoCo's tasks do, and pays for the action [1, 2]."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        return np.ones(3), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.ones(3), float((action == [1, 2]).sum()), False, False, {}


def test_multidiscrete_actions_from_training_to_export(tmp_path):
    vector = gymnasium.vector.SyncVectorEnv([Choices] * 8)
    vector.device = "cpu"
    agent = {"learning_rate": 0.03, "discount_factor": 0, "entropy_loss_scale": 0.01}
    cfg = ppo(network("[gru: 4]"), policy="MultiCategoricalMixin", timesteps=32, **agent)
    runner = Runner(wrap_env(vector, verbose=False), cfg)
    runner.run()
    export_policy(runner.agent, tmp_path / "policy.pt")
    actions, _ = torch.jit.load(tmp_path / "policy.pt")(torch.ones(2, 3), torch.zeros(1, 2, 4))
    assert actions.tolist() == [[1, 2]] * 2


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.uint8])
@pytest.mark.parametrize("cfg", [ppo, sac])
def test_spaces_need_not_be_float32(cfg, dtype):
    env = lab(observations=spaces.Box(0, 9, (3,), dtype), actions=spaces.Box(-1, 1, (1,), float))
    assert act(Runner(env, cfg()).agent, torch.ones(4, 3))[0].dtype == torch.float32


DOUBLES = spaces.Box(-np.inf, np.inf, (3,), np.float64)


@pytest.mark.parametrize("layers", ["[4]", "[gru: 4]"])
@pytest.mark.parametrize(
    ("space", "source"),
    [(DOUBLES, "OBSERVATIONS"), (spaces.Dict(joints=DOUBLES), "OBSERVATIONS['joints']")],
)
def test_a_float64_space_trains_with_either_agent(space, source, layers):
    cfg = ppo(network(layers, source), timesteps=8, value_clip=0)
    assert trains_every_weight(Runner(lab(observations=space), cfg))


SEPARATE = {"value": network("[4]"), "timesteps": 8}
KINDS = {
    "shared": (lambda: ppo(network("[4, layer_norm, lstm: 4]"), timesteps=8), None),
    "multivariate": (lambda: ppo(policy="MultivariateGaussianMixin", **SEPARATE), None),
    "categorical": (lambda: ppo(policy="CategoricalMixin", **SEPARATE), spaces.Discrete(2)),
    "multi": (lambda: ppo(policy="MultiCategoricalMixin", **SEPARATE), Choices.action_space),
    "sac": (lambda: sac(timesteps=7), None),
    "td3": (lambda: td3(timesteps=7), None),
}


def acted(policy):
    torch.manual_seed(0)
    states = [torch.rand_like(state) for state in calls.zero_states(policy)]
    actions, outputs = calls.act(policy, {OBSERVATIONS: torch.rand(4, 3), "rnn": states}, "policy")
    return [actions, *outputs["rnn"]]


def trained_policy(name):
    make, actions = KINDS[name]
    runner = Runner(lab(actions=actions), make())
    runner.run()
    return runner.agent.policy


@pytest.mark.parametrize("name", KINDS)
def test_a_trained_policy_can_be_copied_and_pickled(name):
    policy = trained_policy(name)
    expected, random_state = acted(policy), torch.get_rng_state()
    copies = copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))
    assert torch.get_rng_state().equal(random_state)
    for weight in policy.parameters():
        weight.data.zero_()
    for other in (*copies, copy.deepcopy(copies[1])):
        torch.testing.assert_close(acted(other), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_pickled_policy_opens_in_another_process(tmp_path):
    policies = [trained_policy(name) for name in KINDS]
    (tmp_path / "in").write_bytes(pickle.dumps(policies))
    script = (
        "import pickle, sys, torch; policies = pickle.load(open(sys.argv[1], 'rb'));"
        f"from {__name__} import acted; torch.save([*map(acted, policies)], sys.argv[2])"
    )
    python("-c", script, tmp_path / "in", tmp_path / "out")
    torch.testing.assert_close(torch.load(tmp_path / "out"), [*map(acted, policies)])
