"""A `fastrnn.Recurrent` under the mixin: in every agent, in graphs, and in export."""

import functools

import onnxruntime
import pytest
import torch

import fastrnn
from fastrnn._cli.pendulum import Pendulum
from fastrnn.skrl import DDPG_RNN, PPO_RNN, SAC_RNN, TD3_RNN, RecurrentMixin, export_policy
from tests.cells import OWN_CELLS, LayerNormGRU, ThreeStates, each_episode, exact
from tests.skrl import setups
from tests.skrl.agents import small_agents
from tests.skrl.environments import Logged, Noise
from tests.skrl.sample_models import Headed, actors, critics, policy, value
from tests.skrl.versions import OBSERVATIONS

AGENTS = {"ppo": PPO_RNN, "sac": SAC_RNN, "td3": TD3_RNN, "ddpg": DDPG_RNN}


class Own(RecurrentMixin, Headed):
    def __init__(self, env, width, kind, actions=False):
        Headed.__init__(self, env, width, 8, actions)
        RecurrentMixin.__init__(self, env.num_envs, sequence_length=4)
        self.rnn = kind(3, 8, batch_first=kind is ThreeStates)

    def features(self, inputs, role):
        return self.recur(self.rnn, inputs[OBSERVATIONS], inputs)


def build(name, env, kind, **cfg):
    options = {"base": Own, "kind": kind}
    models = {
        "ppo": lambda: {"policy": policy(env, **options), "value": value(env, **options)},
        "sac": lambda: {"policy": policy(env, **options)} | critics(env, **options),
        "td3": lambda: actors(env, **options) | critics(env, **options),
        "ddpg": lambda: actors(env, **options) | critics(env, ["critic"], **options),
    }[name]()
    return getattr(setups, name)(env, models, **cfg)


@pytest.mark.parametrize("kind", OWN_CELLS)
@pytest.mark.parametrize("name", AGENTS)
def test_every_agent_trains_every_weight(name, kind):
    env = Noise()
    setups.train_and_expect_change(env, build(name, env, kind), 12)


@pytest.mark.parametrize("kind", OWN_CELLS)
def test_acting_and_training_see_what_a_loop_over_episodes_does(kind):
    env = Logged(Noise())
    agent = build("ppo", env, kind, learning_rate=0.0, learning_epochs=1)
    setups.trainer(env, agent, 16).train()
    observations = env.logged("observations").cpu()
    done = (env.logged("terminated") | env.logged("truncated")).cpu()[..., 0]
    assert done.any()
    expected, _ = each_episode(exact(agent.policy.rnn), observations.double(), done=done)
    assert any("terminated" in inputs for inputs, _ in agent.policy.calls)
    for inputs, features in agent.policy.calls:  # an observation tells its step and environment
        same = inputs[OBSERVATIONS].cpu()[:, None] == observations.flatten(0, 1)
        wanted = expected.flatten(0, 1)[same.all(2).int().argmax(1)]
        torch.testing.assert_close(features.cpu(), wanted.float())


@pytest.mark.device
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_graphs_learn_the_eager_weights(name, replays, monkeypatch):
    monkeypatch.setattr(fastrnn, "LSTM", LayerNormGRU)  # in the small agents' networks
    cfg = {"experiment": {"write_interval": 0, "checkpoint_interval": 0}}
    cfg |= {"mini_batches": 1} if name == "ppo" else {"learning_starts": 26}
    learned = []
    for cuda_graph in (False, True):
        torch.manual_seed(0)
        env = Pendulum(3, torch.device("cuda"), 0)
        kind = functools.partial(AGENTS[name], cuda_graph=cuda_graph)
        agent = small_agents.build(name, env, kind, **cfg)
        setups.train_and_expect_change(env, agent, 32)
        learned.append(setups.weights(agent.policy))
    assert isinstance(agent.policy.rnn, LayerNormGRU)
    assert len(replays) > {"ppo": 29, "sac": 26}[name]  # those of acting, and some of updates
    torch.testing.assert_close(*learned)


@pytest.mark.parametrize("kind", OWN_CELLS)
def test_an_exported_policy_lives_through_an_episode(kind, tmp_path):
    agent = build("ppo", Noise(), kind)
    for file in ("policy.pt", "policy.onnx"):
        export_policy(agent, tmp_path / file)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    def by_onnx(*given):
        feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), given, strict=True)}
        return map(torch.from_numpy, session.run(None, feed))

    model, observations = agent.policy.cpu(), torch.randn(5, 2, 3)
    expected = model.head(each_episode(model.rnn, observations)[0])
    for step in (torch.jit.load(tmp_path / "policy.pt"), by_onnx):
        states = [torch.zeros(1, 2, size) for size in model.rnn.state_sizes]
        for seen, wanted in zip(observations, expected, strict=True):
            actions, *states = step(seen, *states)
            torch.testing.assert_close(actions, wanted)


def test_a_layer_within_a_cell_has_no_state_in_the_agent():
    model = value(Noise, Own, kind=LayerNormGRU)
    model.rnn.inner = fastrnn.GRU(3, 3)
    assert [size[2] for size in model.get_specification()["rnn"]["sizes"]] == [8]


def test_a_cell_is_compiled_in_place():
    env = Noise()
    agent = build("ppo", env, LayerNormGRU)
    agent.policy.rnn = torch.compile(agent.policy.rnn, backend="eager")
    with pytest.raises(ValueError, match=r"call layer\.compile\(\)"):
        setups.trainer(env, agent, 1).train()
