import copy
import functools
import importlib.metadata
import pickle

import pytest
import torch
from rl_games.algos_torch import a2c_continuous, flatten, model_builder, network_builder
from rl_games.common.layers.recurrent import LSTMWithDones, RnnWithDones
from torch import nn

import fastrnn
from benchmarks.frameworks import with_rl_games
from tests.frameworks.checks import SMALL, assert_declines, assert_learns_as_stock, networks
from tests.frameworks.rl_games_runs import configuration, discrete

pytestmark = [pytest.mark.filterwarnings("error:fastrnn leaves"), pytest.mark.usefixtures("folder")]


class Watching:
    """Keeps the agent, which a Runner does not return."""

    def __init__(self, params, ours):
        self.runner = with_rl_games.runner(params, ours)
        self.runner.algo_observer.after_init = self._keep
        self.runner.algo_observer.process_infos = lambda *_: None
        self.runner.algo_observer.after_print_stats = lambda *_: None

    def _keep(self, agent):
        self.agent, self.start = agent, with_rl_games.weights(agent)

    def train(self, **arguments):
        self.runner.run({"train": True, **arguments})
        learnt = with_rl_games.weights(self.agent)
        return self.start, {key.replace("._orig_mod", ""): value for key, value in learnt.items()}


def training(params):
    return lambda ours: Watching(params, ours).train()


@networks("lstm", "gru")
def test_it_learns_stocks_weights_in_one_call_for_each_minibatch(sizes, calls):
    assert_learns_as_stock(training(configuration(sizes)))
    assert calls == [(4, 6, 8)] * (3 * 2 * 2)  # iterations, epochs and minibatches


@pytest.mark.slow_for_gru
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({"network": {"separate": True}, "rnn": {"layer_norm": True}}, 2),
        ({"central": True, "rnn": {"before_mlp": True, "layer_norm": True}}, 2),
        ({"rnn": {"concat_input": True, "concat_output": True}}, 1),
        ({"zero_rnn_on_done": False}, 1),
    ],
    ids=["separate", "central value", "concat", "no resets"],
)
def test_every_kind_of_network_is_served(cell, changes, layers, calls):
    assert_learns_as_stock(training(configuration(SMALL._replace(cell=cell), **changes)))
    assert len(calls) == layers * 3 * 2 * 2


def test_discrete_actions(calls):
    assert_learns_as_stock(training(discrete(configuration())))
    assert calls


def test_with_no_memory_it_is_stock():
    params = configuration()
    del params["network"]["rnn"]
    train = training(params)
    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


@pytest.mark.skipif(importlib.metadata.version("rl-games") < "1.6.5", reason="it does not compile")
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_under_its_default_torch_compile(backend, monkeypatch):
    # With torch's own random numbers, or it would sample other actions than stock does.
    options = {"fallback_random": True} if backend == "inductor" else None
    compiled = functools.partial(torch.compile, backend=backend, options=options)
    monkeypatch.setattr(torch, "compile", lambda model, mode: compiled(model))

    def train(ours):
        params = configuration(central=backend == "inductor")
        if ours:
            del params["config"]["torch_compile"]
        watching = Watching(params, ours)
        found = watching.train()
        assert hasattr(watching.agent.model, "_orig_mod") == ours
        return found

    assert_learns_as_stock(train)


def test_under_mixed_precision(monkeypatch):
    """rl_games names CUDA in its autocast, so here that is redirected. Stock stays in float32."""
    autocast, dtypes = torch.amp.autocast, set()
    for module in (torch.amp, torch.cuda.amp):
        monkeypatch.setattr(module, "autocast", lambda *_, **options: autocast("cpu", **options))

    def note(layer, inputs):
        if isinstance(layer, fastrnn.LSTM):
            dtypes.add(inputs[0].dtype)

    with nn.modules.module.register_module_forward_pre_hook(note):
        assert_learns_as_stock(
            lambda ours: training(configuration(mixed_precision=ours))(ours), tolerance=0.3
        )
    assert dtypes == {torch.float32, torch.bfloat16}


def test_an_agent_that_the_user_registers_is_served(calls):
    params = configuration() | {"algo": {"name": "own"}}
    watching = Watching(params, True)
    watching.runner.algo_factory.register_builder("own", a2c_continuous.A2CAgent)
    watching.train()
    assert calls
    assert isinstance(watching.agent.model.a2c_network.rnn, LSTMWithDones)


def with_layer(layer, cell, monkeypatch):
    """The configuration of a network of the user's, whose states are those of `cell`."""

    class Own(network_builder.A2CBuilder):
        def build(self, *arguments, **keywords):
            network = super().build(*arguments, **keywords)
            network.rnn = layer()
            return network

    monkeypatch.setitem(model_builder.NETWORK_REGISTRY, "own", Own)
    return configuration(SMALL._replace(cell=cell, layers=2), network={"name": "own"})


def test_a_layer_that_the_user_wraps_is_served(calls, monkeypatch):
    params = with_layer(lambda: RnnWithDones(nn.RNN(8, 8, 2)), "gru", monkeypatch)
    assert_learns_as_stock(training(params))
    assert calls


class Halving(LSTMWithDones):
    def forward(self, input, *rest):
        return super().forward(input / 2, *rest)


def test_a_subclass_that_calls_rl_games_forward_is_served(calls, monkeypatch):
    assert_learns_as_stock(training(with_layer(lambda: Halving(8, 8, 2), "lstm", monkeypatch)))
    assert set(calls) == {(4, 6, 8)}


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(8, 8, 2)

    def forward(self, input, states, *_):
        return self.cell(input, states)


@pytest.mark.parametrize(
    ("cell", "layer", "reason"),
    [
        ("gru", Stepping, "found it in Stepping"),
        ("lstm", lambda: LSTMWithDones(8, 8, 2, dropout=0.5), "rnn.rnn .* expected dropout=0"),
    ],
)
def test_a_network_that_it_cannot_serve_is_left_to_stock(cell, layer, reason, monkeypatch):
    assert_declines(training(with_layer(layer, cell, monkeypatch)), reason)


def test_a_layer_that_is_replaced_later_is_served(calls):
    def outputs(ours):
        player = with_rl_games.runner(configuration(), ours).create_player()
        wrapper = player.model.a2c_network.rnn
        wrapper.rnn = nn.LSTM(8, 8)
        starts = (torch.rand(4, 6, 1) < 0.3).float()
        return wrapper(torch.randn(4, 6, 8), tuple(torch.randn(2, 1, 6, 8)), starts)

    torch.testing.assert_close(outputs(True), outputs(False))
    assert calls == [(4, 6, 8)]


def test_a_wrapper_that_was_pickled_under_its_released_name_opens():
    stock, x, starts = LSTMWithDones(8, 8), torch.randn(4, 6, 8), torch.eye(4, 6)[..., None]
    stored = pickle.dumps(stock, protocol=2).replace(
        b"rl_games.common.layers.recurrent\nLSTMWithDones", b"fastrnn.rl_games\n_LSTMWithDones"
    )
    opened, state = pickle.loads(stored), tuple(torch.randn(2, 1, 6, 8))
    torch.testing.assert_close(opened(x, state, starts), stock(x, state, starts))
    assert isinstance(opened.rnn, fastrnn.LSTM)


def test_a_minibatch_of_one_sequence_is_left_to_stock_which_does_not_reset_there():
    layer, x, starts = LSTMWithDones(1, 1), torch.ones(4, 1, 1), torch.tensor([0, 0, 1, 0])
    state = torch.zeros(1, 1, 1), torch.zeros(1, 1, 1)
    assert layer(x, state, starts.view(4, 1, 1))[0].equal(layer(x, state)[0])
    params = configuration(minibatch_size=4, max_epochs=1)
    assert_declines(training(params), "expected a minibatch_size above seq_length, found 4")


def player(ours, checkpoint):
    built = with_rl_games.runner(configuration(central=True), ours).create_player()
    built.restore(checkpoint)
    built.get_batch_size(built.env.reset()["obs"], 1)
    built.reset()
    return built


@pytest.mark.parametrize("saved_by_us", [True, False])
def test_checkpoints_play_and_resume_both_ways(saved_by_us, tmp_path):
    _, learnt = Watching(configuration(central=True), saved_by_us).train()
    (checkpoint,) = tmp_path.glob("runs/*/nn/last_*.pth")
    assert b"fastrnn" not in checkpoint.read_bytes()
    ours, stock = player(True, checkpoint), player(False, checkpoint)
    assert isinstance(ours.model.a2c_network.rnn.rnn, fastrnn.LSTM)
    for x in torch.randn(5, 6, 5):
        torch.testing.assert_close(ours.get_action(x, True), stock.get_action(x, True))

    def resume(ours):
        params = configuration(central=True, max_epochs=4, train_dir="resumed")
        return learnt, Watching(params, ours).train(checkpoint=str(checkpoint))[1]

    assert_learns_as_stock(resume)


def test_a_player_runs_whole_games():
    def last_states(ours):
        params = configuration(player={"use_vecenv": True, "games_num": 10})
        built = with_rl_games.runner(params, ours).create_player()
        built.run()
        return built.states

    torch.testing.assert_close(last_states(True), last_states(False))


def test_its_tracing_adapter_exports_the_network():
    class Policy(nn.Module):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def forward(self, inputs):
            mean, _, _, states = self.network(inputs)
            return mean, *states

    def policy(ours):
        built = with_rl_games.runner(configuration(), ours).create_player()
        return Policy(copy.deepcopy(built.model.a2c_network))

    def inputs():
        return {"obs": torch.randn(1, 5), "rnn_states": tuple(torch.randn(2, 1, 1, 8))}

    adapter = flatten.TracingAdapter(policy(True), inputs())
    traced = torch.jit.trace(adapter, adapter.flattened_inputs)
    assert "fastrnn::" not in str(traced.inlined_graph)
    other = inputs()
    torch.testing.assert_close(traced(*flatten.flatten_to_tuple(other)[0]), policy(False)(other))
