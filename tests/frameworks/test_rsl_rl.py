"""Runs on the installed rsl_rl. `make frameworks` runs it on the other versions."""

import functools
import importlib.metadata

import onnxruntime
import pytest
import torch
from rsl_rl.algorithms import PPO
from rsl_rl.models import RNNModel
from rsl_rl.storage import RolloutStorage
from rsl_rl.utils import unpad_trajectories
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastrnn.rsl_rl
from benchmarks.frameworks import with_rsl_rl
from tests.frameworks.checks import SMALL, assert_declines, assert_learns_as_stock, networks

pytestmark = pytest.mark.filterwarnings("error:fastrnn leaves", "ignore:The product of")
MAJOR = int(importlib.metadata.version("rsl-rl-lib").split(".")[0])
ALGORITHMS = pytest.mark.parametrize("algorithm", ["PPO", "Distillation"])


def build(ours, algorithm="PPO", sizes=SMALL, **changes):
    """A change that is a dict is merged into that section."""
    cfg = with_rsl_rl.configuration(sizes, algorithm, ours)
    for key, change in changes.items():
        key = "algorithm" if key == "settings" else key
        cfg[key] = cfg[key] | change if isinstance(change, dict) else change
        if isinstance(change, dict) and change.get("class_name") == "MLPModel":
            cfg[key] = {name: value for name, value in cfg[key].items() if "rnn" not in name}
    torch.manual_seed(0)
    return with_rsl_rl.runner(sizes, cfg)


def training(*arguments, **changes):
    def train(ours):
        runner = build(ours, *arguments, **changes)
        start = with_rsl_rl.weights(runner)
        runner.learn(3)
        return start, with_rsl_rl.weights(runner)

    return train


@networks("lstm", "gru")
def test_ppo_learns_stocks_weights_from_whole_rows(sizes, calls):
    assert_learns_as_stock(training("PPO", sizes))
    assert calls == [(8, 3, 5)] * (3 * 2 * 2 * 2)  # iterations, epochs, minibatches and models


@networks("lstm", "gru")
def test_distillation_learns_stocks_weights_in_a_call_for_each_gradient_step(sizes, calls):
    assert_learns_as_stock(training("Distillation", sizes))
    assert calls == [(4, 6, 5)] * (3 * 2 * 2)


@pytest.mark.parametrize("window", [1, 3, 7, 11, 16])
def test_a_gradient_step_may_span_epochs_or_leave_steps_over(window):
    sizes = SMALL._replace(window=window)
    settings = {"loss_type": "huber", "max_grad_norm": 0.1}
    assert_learns_as_stock(training("Distillation", sizes, settings=settings))


@ALGORITHMS
def test_it_reports_stocks_losses(algorithm):
    def losses(ours):
        torch.manual_seed(0)
        session = with_rsl_rl.session(SMALL._replace(window=5), ours, "cpu", "", algorithm)
        session.collect()
        return session.update()

    torch.testing.assert_close(losses(True), losses(False), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "plain"),
    [("PPO", "critic"), ("PPO", "actor"), ("Distillation", "teacher")],
)
def test_one_model_may_have_no_memory(algorithm, plain, calls):
    assert_learns_as_stock(training(algorithm, **{plain: {"class_name": "MLPModel"}}))
    assert calls


@pytest.mark.parametrize("roles", [("actor", "critic"), ("student", "teacher")])
def test_with_no_memory_at_all_it_is_stock(roles):
    plain = dict.fromkeys(roles, {"class_name": "MLPModel"})  # noqa: RUF024, since it is only read
    train = training("PPO" if "actor" in roles else "Distillation", **plain)
    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_minibatches_that_do_not_divide_the_environments_are_stocks():
    settings = {"normalize_advantage_per_mini_batch": True}
    sizes = SMALL._replace(environments=11, minibatches=4)
    assert_learns_as_stock(training("PPO", sizes, settings=settings))


def test_more_minibatches_than_environments_are_refused():
    with pytest.raises(ValueError, match="num_mini_batches from 1 to the 6 environments, found 7"):
        build(True, "PPO", SMALL._replace(minibatches=7)).learn(1)


def test_rnd_is_served_where_stock_keeps_padding_from_it():
    def train(ours):
        sizes = {"num_outputs": 2, "predictor_hidden_dims": [4], "target_hidden_dims": [4]}
        changes = {"settings": {"rnd_cfg": sizes | {"weight": 1.0}}}
        return training(obs_groups={"rnd_state": ["policy"]}, **changes)(ours)

    if MAJOR >= 6:
        assert_learns_as_stock(train)
    else:
        assert_declines(train, "expected rsl_rl 6 with RND")


class Skipping(RNNModel):
    """Adds the observations to the memory's output, as a user might."""

    def get_latent(self, obs, masks=None, hidden_state=None):
        seen = obs["policy"] if masks is None else unpad_trajectories(obs["policy"], masks)
        assert seen.dim() == (2 if masks is None else 3)
        return super().get_latent(obs, masks, hidden_state) + seen.mean(-1, keepdim=True)


def test_a_model_of_the_users_gets_the_masks_that_it_expects(calls):
    models = {"actor": {"class_name": Skipping}, "critic": {"class_name": "MLPModel"}}
    assert_learns_as_stock(training(**models))
    assert set(calls) == {(8, 3, 5)}


class Remembering(RNNModel):
    def reset(self, dones=None, hidden_state=None):
        if dones is None:
            super().reset(dones, hidden_state)


class Subclassed(nn.LSTM): ...


def changed(change):
    def make(*arguments, **keywords):
        model = RNNModel(*arguments, **keywords)
        change(model)
        return model

    return make


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Remembering, "inherit RNNModel.reset"),
        (changed(lambda m: m.mlp.append(nn.Dropout(0.5))), "no batch norm or dropout .* mlp"),
        (changed(lambda m: setattr(m, "other", nn.GRU(1, 1))), "other in RNNModel"),
        (changed(lambda m: setattr(m.rnn, "rnn", Subclassed(5, 8))), "found Subclassed"),
        (
            changed(lambda m: setattr(m.rnn, "rnn", nn.LSTM(5, 8, 2, dropout=0.5))),
            "critic's rnn.rnn, expected dropout=0",
        ),
    ],
)
def test_a_network_that_it_cannot_serve_is_left_to_stock(model, reason):
    assert_declines(training(critic={"class_name": model}), reason)


def test_a_student_of_the_users_is_left_to_stock():
    assert_declines(training("Distillation", student={"class_name": Skipping}), "found Skipping")


def test_a_storage_of_the_users_is_kept():
    class Own(RolloutStorage): ...

    stock = build(False).alg
    stock.storage.__class__ = Own
    with pytest.warns(UserWarning, match="expected a RolloutStorage, found Own"):
        ours = fastrnn.rsl_rl.PPO(stock.actor, stock.critic, stock.storage)
    assert type(ours.storage) is Own


def test_only_the_first_states_are_stored():
    def stored(ours):
        runner = build(ours)
        runner.learn(2)
        leaves = torch.utils._pytree.tree_leaves(vars(runner.alg.storage))
        return sum(x.numel() for x in leaves if torch.is_tensor(x) and x.shape[-2:] == (6, 8))

    assert (stored(False), stored(True)) == (8 * 4 * 6 * 8, 4 * 6 * 8)


class HostReads(TorchDispatchMode):
    """Counts the ops that would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        name = op.overloadpacket.__name__
        by_mask = name == "index" and any(
            part is not None and part.dtype == torch.bool for part in arguments[1]
        )
        self.count += by_mask or name in ("_local_scalar_dense", "nonzero")
        return op(*arguments, **keywords or {})


def test_minibatches_and_models_read_nothing_on_the_host():
    def reads(ours):
        runner = build(ours, critic={"class_name": "MLPModel"})
        runner.learn(1)
        with HostReads() as mode:
            for batch in runner.alg.storage.recurrent_mini_batch_generator(2, 1):
                models = runner.alg.actor, runner.alg.critic
                for model, state in zip(models, batch.hidden_states, strict=True):
                    model(batch.observations, batch.masks, state).sum().backward()
        return mode.count

    assert reads(False) > reads(True) == 0


@ALGORITHMS
@pytest.mark.parametrize("saved_by_us", [True, False])
def test_checkpoints_load_both_ways(algorithm, saved_by_us, tmp_path):
    saver, loader = build(saved_by_us, algorithm), build(not saved_by_us, algorithm)
    saver.learn(1)
    saver.save(tmp_path / "model.pt")
    torch.load(tmp_path / "model.pt", weights_only=True)  # so it names no class of ours
    loader.load(tmp_path / "model.pt")
    torch.testing.assert_close(with_rsl_rl.weights(loader), with_rsl_rl.weights(saver))
    loader.learn(1)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("kind", ["jit", pytest.param("onnx", marks=pytest.mark.slow)])
def test_its_exporters_write_the_policy(cell, kind, tmp_path):
    sizes = SMALL._replace(cell=cell, layers=2)
    runner, stock = build(True, "PPO", sizes), build(False, "PPO", sizes).get_inference_policy()
    runner.learn(1)
    stock.load_state_dict(runner.get_inference_policy().state_dict())
    getattr(runner, f"export_policy_to_{kind}")(str(tmp_path), "policy")
    if kind == "jit":
        act = torch.jit.load(tmp_path / "policy")
        assert "fastrnn::" not in str(act.inlined_graph)
    else:
        session = onnxruntime.InferenceSession(tmp_path / "policy")
        states = {each.name: torch.zeros(2, 1, 8).numpy() for each in session.get_inputs()[1:]}

        def act(x):
            actions, *following = session.run(None, {"obs": x.numpy(), **states})
            states.update(zip(states, following, strict=False))
            return torch.from_numpy(actions)

    for x in torch.randn(5, 1, 5):
        torch.testing.assert_close(act(x), stock({"policy": x}))


@pytest.mark.skipif(not hasattr(PPO, "compile"), reason="this rsl_rl has neither")
@ALGORITHMS
class TestOptions:
    @pytest.mark.slow
    def test_compiled(self, algorithm, monkeypatch):
        traced = functools.partial(torch.compile, backend="eager")
        monkeypatch.setattr(torch, "compile", lambda model, mode: traced(model))

        def train(ours):
            found = training(algorithm, torch_compile_mode="default" if ours else None)(ours)
            return [{k.replace("._orig_mod", ""): v for k, v in each.items()} for each in found]

        assert_learns_as_stock(train)

    def test_mixed_precision(self, algorithm):
        """Stock's own LSTM needs a CPU with bfloat16, so it stays in float32."""

        def train(ours):
            return training(algorithm, settings={"use_mixed_precision": ours})(ours)

        assert_learns_as_stock(train, tolerance=0.3)
