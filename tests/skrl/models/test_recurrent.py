import copy
import warnings

import pytest
import torch
from skrl.models.torch import Model
from torch import nn

import fastrnn
from fastrnn.skrl import RecurrentMixin
from fastrnn.skrl._models.recurrent import _warn_of_stock_agents
from tests.oracle import CELLS, as_hx, assert_close, by_episode, parts
from tests.skrl.environments import Noise
from tests.skrl.sample_models import critics, policy, shared, value
from tests.skrl.setups import ppo, sac, train_and_expect_change
from tests.skrl.versions import OBSERVATIONS, spaces, stock


class Layers(RecurrentMixin, Model):
    act = compute = None  # the tests call `recur` themselves

    def __init__(self, names=None, **modules):
        Model.__init__(self, **spaces(Noise))
        RecurrentMixin.__init__(self, num_envs=4, sequence_length=3, layers=names)
        for name, module in modules.items():
            self.add_module(name, module)

    def random_states(self, rows):
        sizes = self.get_specification()["rnn"]["sizes"]
        return {"rnn": [torch.randn(layers, rows, hidden) for layers, _, hidden in sizes]}


def exact(layer):
    twin = getattr(nn, layer.mode)(layer.input_size, layer.hidden_size, layer.num_layers)
    twin.batch_first = True
    twin.load_state_dict(layer.state_dict())
    return twin.double()


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("window", [(), (2,)])
@pytest.mark.parametrize("training", [False, True])
def test_recur_equals_the_oracle(cell, batch_first, window, training):
    model = Layers(rnn=getattr(fastrnn, cell.upper())(3, 5, 2, batch_first=batch_first))
    steps, x, inputs = 3 if training else 1, torch.randn(12, *window, 3), model.random_states(12)
    done = torch.zeros(12, *window or (1,), dtype=torch.bool)
    if training:
        inputs |= {"terminated": torch.rand(12, 1) < 0.3, "truncated": torch.rand(12, 1) < 0.3}
        done[:, -1:] = inputs["terminated"] | inputs["truncated"]
    y, outputs = model.recur(model.rnn, x, inputs)

    hx = as_hx([state[:, ::steps].double() for state in inputs["rnn"]])
    out, final = by_episode(exact(model.rnn), x.view(12 // steps, -1, 3).double(), hx, done)
    expected = [out.reshape(12, *window, 5), *parts(final)]
    assert_close(dict(enumerate([y, *outputs["rnn"]])), dict(enumerate(expected)))


def test_specification_lists_every_state_in_order():
    modules = {"a": fastrnn.LSTM(3, 5, 2), "b": nn.Sequential(fastrnn.GRU(5, 6)), "c": nn.GRU(1, 1)}
    for names, sizes in (
        (None, [(2, 4, 5), (2, 4, 5), (1, 4, 6)]),
        (["b.0", "b.0"], [(1, 4, 6), (1, 4, 6)]),
    ):
        found = Layers(names, **modules).get_specification()
        assert found == {"rnn": {"sequence_length": 3, "sizes": sizes}}


def test_a_layer_named_twice_has_two_states():
    model = Layers(["gru", "lstm", "gru"], gru=fastrnn.GRU(3, 3), lstm=fastrnn.LSTM(3, 3))
    x, inputs = torch.randn(4, 3), model.random_states(4)
    y, outputs = x, None
    for layer in (model.gru, model.gru, model.lstm):
        y, outputs = model.recur(layer, y, inputs, outputs)

    first, h, c, second = inputs["rnn"]
    expected, first = nn.GRU.forward(model.gru, x[None], first)
    expected, second = nn.GRU.forward(model.gru, expected, second)
    expected, (h, c) = nn.LSTM.forward(model.lstm, expected, (h, c))
    torch.testing.assert_close([y, *outputs["rnn"]], [expected[0], first, h, c, second])
    with pytest.raises(ValueError, match=r"2 call\(s\) of layer 'gru' in a step, found one more"):
        model.recur(model.gru, y, inputs, outputs)


def test_layers_may_change_after_a_call():
    model, x = Layers(first=fastrnn.GRU(3, 5)), torch.randn(4, 3)
    model.recur(model.first, x, inputs := model.random_states(4))
    model.first = fastrnn.GRU(3, 5)
    found, _ = model.recur(model.first, x, inputs)
    torch.testing.assert_close(found, nn.GRU.forward(model.first, x[None], inputs["rnn"][0])[0][0])
    model.second = fastrnn.GRU(3, 2)
    _, outputs = model.recur(model.first, x, {"rnn": [*inputs["rnn"], torch.zeros(1, 4, 2)]})
    assert len(outputs["rnn"]) == 2


def test_init_state_dict_materialises_lazy_layers():
    model = policy(Noise)
    model.head = nn.LazyLinear(2)
    model.init_state_dict(role="policy")
    assert model.head.weight.shape == (2, 8)


def test_a_copy_runs_its_own_layers():
    model = value(Noise)
    twin, inputs = copy.deepcopy(model), {OBSERVATIONS: torch.randn(4, 3)}
    inputs["rnn"] = [torch.zeros(1, 4, 8)] * 2
    expected = model.act(inputs)[0]
    nn.init.zeros_(model.rnn.weight_ih_l0)
    torch.testing.assert_close(twin.act(inputs)[0], expected)


@pytest.mark.parametrize(
    ("rows", "inputs", "message"),
    [
        (4, {"rnn": None}, "needs a recurrent agent, such as fastrnn.skrl.PPO_RNN"),
        (32, {}, r"shapes \[\(1, 32, 5\)\], found \[\(1, 4, 5\)\]: .* a row for each step"),
        (4, {"rnn": [torch.zeros(1, 4, 7)]}, "another model's"),
        (4, {"terminated": torch.zeros(4, 1)}, "whole sequences of 3 steps, found 4 rows"),
        (
            6,
            {"rnn": [torch.zeros(1, 6, 5)], "terminated": torch.zeros(2, 3)},
            r"terminated of shape \[6, 1\], found \[2, 3\]",
        ),
    ],
)
def test_wrong_inputs(rows, inputs, message):
    model = Layers(gru=fastrnn.GRU(3, 5))
    with pytest.raises(ValueError, match=message):
        model.recur(model.gru, torch.zeros(rows, 3), model.random_states(4) | inputs)


def test_wrong_layers():
    model = Layers(gru=fastrnn.GRU(3, 5), other=nn.GRU(3, 5))
    with pytest.raises(ValueError, match=r"\['gru'\], found torch\.nn"):
        model.recur(model.other, torch.zeros(4, 3), model.random_states(4))
    with pytest.raises(ValueError, match=r"of \['gru'\], found 'lstm'"):
        Layers(["lstm"], gru=model.gru).get_specification()
    with pytest.raises(TypeError, match="list of names"):
        Layers("gru", gru=model.gru)
    with pytest.raises(ValueError, match="'gru' is bidirectional"):
        Layers(gru=fastrnn.GRU(3, 5, bidirectional=True)).get_specification()


def test_wrong_construction():
    class Backwards(Model, RecurrentMixin):
        act = compute = None

    with pytest.raises(TypeError, match="RecurrentMixin before Model"):
        RecurrentMixin.__init__(Backwards(**spaces(Noise)), 4, 3)
    with pytest.raises(ValueError, match="sequence_length to be a positive integer, found 0"):
        policy(Noise, length=0)


def stock_models(name, env):
    both = ("", "target_")
    actors = {f"{prefix}policy": value(env, width=2) for prefix in both}
    return {
        "ddpg": actors | {f"{prefix}critic": value(env, actions=True) for prefix in both},
        "td3": actors | critics(env),
        "sac": {"policy": policy(env)} | critics(env),
    }.get(name, {"policy": policy(env), "value": value(env)})


@pytest.mark.parametrize("name", ["a2c", "ddpg", "ppo", "rpo", "sac", "td3", "trpo"])
def test_trains_under_each_stock_agent_with_one_warning(name):
    _warn_of_stock_agents.cache_clear()
    env = Noise()
    models = stock_models(name, env)
    cfg = {"learning_rate_scheduler": torch.optim.lr_scheduler.ConstantLR}  # 1.4's A2C needs one
    agent = (ppo if "value" in models else sac)(env, models, stock(name), **cfg)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train_and_expect_change(env, agent, 16)
    assert sum("trains on the wrong state" in str(w.message) for w in caught) == 1


def test_a_trained_model_can_be_copied():
    env = Noise()
    agent = ppo(env, shared(env), learning_epochs=1)
    train_and_expect_change(env, agent, 8)
    agent.policy.calls.clear()
    torch.testing.assert_close(copy.deepcopy(agent.policy).state_dict(), agent.policy.state_dict())
