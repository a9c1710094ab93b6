"""rsl_rl's own models and algorithms, on the installed version. `make frameworks` has others."""

import copy
import functools
import inspect
import pickle

import numpy as np
import pytest
import torch
from rsl_rl.algorithms import PPO
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.frameworks import with_rsl_rl
from benchmarks.frameworks.with_rsl_rl import MAJOR, Environment
from fastrnn.rsl_rl._versions import RESOLVES_MODULES, STATE
from tests.frameworks.checks import SMALL, assert_declines, assert_learns_as_stock, networks
from tests.frameworks.rsl_rl_runs import ROWS, build, memory, policy, training

pytestmark = pytest.mark.filterwarnings("error:fastrnn leaves", "ignore:The product of")
ALGORITHMS = pytest.mark.parametrize("algorithm", ["PPO", "Distillation"])


@networks("lstm", "gru")
def test_ppo_learns_stocks_weights_from_whole_rows(sizes, calls):
    assert_learns_as_stock(training("PPO", sizes))
    assert calls == [ROWS] * (3 * 2 * 2 * 2)  # iterations, epochs, minibatches and models


@networks("lstm", "gru")
def test_distillation_learns_stocks_weights_in_a_call_for_each_gradient_step(sizes, calls):
    assert_learns_as_stock(training("Distillation", sizes))
    assert calls == [(4, 6, 5)] * (3 * 2 * 2)


@ALGORITHMS
@pytest.mark.parametrize("our_runner", [False, True] if RESOLVES_MODULES else [True])
def test_the_configuration_may_name_our_algorithm(algorithm, our_runner, calls):
    def train(ours):
        named = {"class_name": f"fastrnn.rsl_rl:{algorithm}"} if ours else {}
        return training(algorithm, settings=named)(ours and our_runner)

    assert_learns_as_stock(train)
    assert set(calls) == {ROWS if algorithm == "PPO" else (4, 6, 5)}


@pytest.mark.parametrize("window", [1, 3, 7, 11, 16])
def test_a_gradient_step_may_span_epochs_or_leave_steps_over(window):
    def clip(runner):
        runner.alg.max_grad_norm = 0.1

    sizes, settings = SMALL._replace(window=window), {"loss_type": "huber"}
    assert_learns_as_stock(training("Distillation", sizes, settings=settings, then=clip))


@ALGORITHMS
def test_it_reports_stocks_losses(algorithm):
    def losses(ours):
        torch.manual_seed(0)
        session = with_rsl_rl.session(SMALL._replace(window=5), ours, "cpu", "", algorithm)
        session.collect()
        return session.update()

    torch.testing.assert_close(losses(True), losses(False), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("algorithm", ["PPO", "Distillation"])
def test_with_no_memory_at_all_it_is_stock(algorithm):
    roles = ("actor", "critic") if algorithm == "PPO" else ("student", "teacher")
    plain = {role: {"class_name": "MLPModel"} for role in roles}
    older = {"policy": {"class_name": "ActorCritic" if algorithm == "PPO" else "StudentTeacher"}}
    train = training(algorithm, **plain if MAJOR >= 4 else older)
    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_minibatches_that_do_not_divide_the_environments_are_stocks():
    settings = {"normalize_advantage_per_mini_batch": True}
    sizes = SMALL._replace(environments=11, minibatches=4)
    assert_learns_as_stock(training("PPO", sizes, settings=settings))


def test_more_minibatches_than_environments_are_refused():
    with pytest.raises(ValueError, match="num_mini_batches from 1 to the 6 environments, found 7"):
        build(True, "PPO", SMALL._replace(minibatches=7)).learn(1)


def test_rnd_is_served_though_it_learns_the_padding_before_version_6(calls):
    def train(ours):
        sizes = {"num_outputs": 2, "predictor_hidden_dims": [4], "target_hidden_dims": [4]}
        changes = {"settings": {"rnd_cfg": sizes | {"weight": 1.0}}}
        return training(obs_groups={"rnd_state": ["policy"]}, **changes)(ours)

    assert_learns_as_stock(train)
    assert set(calls) == {ROWS}


def test_only_the_first_states_are_stored():
    def stored(ours):
        runner = build(ours)
        runner.learn(2)
        leaves = torch.utils._pytree.tree_leaves(vars(runner.alg.storage))
        return sum(x.numel() for x in leaves if torch.is_tensor(x) and x.shape[-2:] == (6, 8))

    assert (stored(False), stored(True)) == (8 * 4 * 6 * 8, 4 * 6 * 8)


class Selections(TorchDispatchMode):
    """Counts the ops whose results' sizes the host must wait for."""

    count = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        name = op.overloadpacket.__name__
        by_mask = name == "index" and any(
            part is not None and part.dtype == torch.bool for part in arguments[1]
        )
        self.count += by_mask or name == "nonzero"
        return op(*arguments, **keywords or {})


def test_an_update_selects_nothing_by_a_mask():
    def selections(ours):
        runner = build(ours, **{"critic": {"class_name": "MLPModel"}} if MAJOR >= 4 else {})
        runner.learn(1)
        with Selections() as mode:
            runner.alg.update()
        return mode.count

    assert selections(False) > selections(True) == 0


@pytest.mark.parametrize(
    "dones",
    [
        np.array([0, 1, 0, 0, 1, 0]),
        True,
        False,
        [1, 0],
        torch.tensor([1]),
        torch.tensor([0, 2] * 3),
    ],
    ids=["numpy", "true", "false", "list", "one element", "twos"],
)
def test_reset_takes_and_refuses_the_masks_that_stock_does(dones):
    def after_reset(ours):
        runner = build(ours)
        memory(runner)(torch.randn(6, 5))
        try:
            policy(runner).reset(dones)
        except IndexError as error:
            return str(error)
        return getattr(memory(runner), STATE)

    stock, ours = after_reset(False), after_reset(True)
    if isinstance(stock, str):
        assert ours == stock
    else:
        torch.testing.assert_close(ours, stock)


def test_reset_takes_a_mask_on_the_host_for_a_state_on_a_device():
    for ours in (False, True):
        runner = build(ours, sizes=SMALL._replace(cell="gru"))
        setattr(memory(runner), STATE, torch.zeros(1, 6, 8, device="meta"))
        policy(runner).reset(torch.tensor([0, 1, 0, 0, 1, 0]))
        assert getattr(memory(runner), STATE).is_meta


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_layer_that_is_replaced_later_is_served(cell, calls):
    def replace(runner):
        layer = (nn.LSTM if cell == "lstm" else nn.GRU)(5, 8, bias=False)
        memory(runner).rnn = layer
        runner.alg.optimizer.add_param_group({"params": list(layer.parameters())})

    assert_learns_as_stock(training("PPO", SMALL._replace(cell=cell), then=replace))
    assert calls == [ROWS] * (3 * 2 * 2 * 2)


@pytest.mark.parametrize("after", [0, 1])
def test_a_layer_with_dropout_is_left_to_stock(after):
    def train(ours):
        runner = build(ours, "PPO", SMALL._replace(layers=2))
        start = with_rsl_rl.weights(runner)
        runner.learn(after)
        memory(runner).rnn.dropout = 0.5
        runner.learn(2)
        return start, with_rsl_rl.weights(runner)

    assert_declines(train, "expected dropout=0, found 0.5", tolerance=1e-5)


@ALGORITHMS
def test_an_update_that_is_interrupted_leaves_a_policy_that_acts(algorithm):
    def interrupt(*_):
        raise KeyboardInterrupt

    runner = build(True, algorithm)
    runner.alg.optimizer.register_step_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt) as held:  # noqa: F841, as a notebook holds its frames
        runner.learn(1)
    policy(runner).reset()
    assert memory(runner)(torch.randn(7, 5)).shape == (1, 7, 8)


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


def test_a_teacher_is_trained_loaded_and_distilled_as_by_isaac_labs_script(tmp_path, calls):
    def train(ours):
        cfgs = [with_rsl_rl.configuration(SMALL, name) for name in ("PPO", "Distillation")]
        if MAJOR < 3:  # which cannot load a teacher's memory
            cfgs[0]["policy"]["class_name"] = "ActorCritic"
            cfgs[1]["policy"]["teacher_recurrent"] = False
        elif MAJOR == 3:  # whose teacher has no normaliser here
            cfgs[0]["policy"]["actor_obs_normalization"] = False
        torch.manual_seed(0)
        teacher = with_rsl_rl.runner(Environment(SMALL, "cpu"), cfgs[0], ours, str(tmp_path))
        teacher.learn(num_learning_iterations=1)
        student = with_rsl_rl.runner(Environment(SMALL, "cpu"), cfgs[1], ours, str(tmp_path))
        student.load(str(tmp_path / "model_0.pt"))
        start = with_rsl_rl.weights(student)
        student.learn(num_learning_iterations=2)
        own = [name for name in start if "teacher" not in name and "memory_t" not in name]
        return [
            {name: each[name] for name in own} for each in (start, with_rsl_rl.weights(student))
        ]

    assert_learns_as_stock(train)
    assert (4, 6, 5) in calls


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_memory_has_rsl_rls_class(duplicate):
    ours, stock, x = duplicate(memory(build(True))), memory(build(False)), torch.randn(6, 5)
    assert type(ours) is type(stock)
    torch.testing.assert_close(ours(x), stock(x))


def test_a_memory_that_was_pickled_under_its_released_name_opens():
    stock, x = memory(build(False)), torch.randn(6, 5)
    named = f"c{type(stock).__module__}\n{type(stock).__name__}\n".encode()
    stored = pickle.dumps(stock, protocol=2)
    assert named in stored
    opened = pickle.loads(stored.replace(named, b"cfastrnn.rsl_rl\n_RNN\n"))
    torch.testing.assert_close(opened(x), stock(x))


@ALGORITHMS
class TestOptions:
    @pytest.mark.slow
    @pytest.mark.skipif(not hasattr(PPO, "compile"), reason="this rsl_rl does not compile")
    def test_compiled(self, algorithm, monkeypatch):
        traced = functools.partial(torch.compile, backend="eager")
        monkeypatch.setattr(torch, "compile", lambda model, mode: traced(model))

        def train(ours):
            found = training(algorithm, torch_compile_mode="default" if ours else None)(ours)
            return [{k.replace("._orig_mod", ""): v for k, v in each.items()} for each in found]

        assert_learns_as_stock(train)

    @pytest.mark.skipif(
        "use_mixed_precision" not in inspect.signature(PPO).parameters,
        reason="this rsl_rl lacks it",
    )
    def test_mixed_precision(self, algorithm):
        """Stock's own LSTM needs a CPU with bfloat16, so it stays in float32."""

        def train(ours):
            return training(algorithm, settings={"use_mixed_precision": ours})(ours)

        assert_learns_as_stock(train, tolerance=0.3)
