"""rsl_rl's update as CUDA graphs, on a GPU or on the mock one."""

import pytest
import rsl_rl.algorithms
import torch
from rsl_rl.models import RNNModel

from benchmarks.frameworks import with_rsl_rl
from fastrnn._rl.graphs import user_code
from tests.frameworks.checks import (
    ON_A_GPU,
    TINY,
    assert_learns_as_stock,
    assert_replays_equal_eager_steps,
    counting,
)
from tests.frameworks.rsl_rl_runs import build

pytestmark = ON_A_GPU
STEPS = TINY.epochs * TINY.minibatches
slow = pytest.mark.slow


def on_the_gpu(mode="auto", ours=True, settings=(), sizes=TINY, **changes):
    own = {"cuda_graph": mode} if ours else {}
    return build(ours, sizes=sizes, device="cuda", settings=own | dict(settings), **changes)


def training(between=lambda runner: None, **changes):
    def train(mode):
        runner = on_the_gpu(mode, **changes)
        runner.learn(1)
        between(runner)
        runner.learn(2)
        return with_rsl_rl.weights(runner), runner.alg.learning_rate

    return train


class Gated(RNNModel):
    gain = 0.5

    def get_latent(self, obs, masks=None, hidden_state=None):
        return super().get_latent(obs, masks, hidden_state).tanh() * self.gain


def test_a_minibatch_is_one_replay_and_an_update_one_read(replays):
    runner = on_the_gpu(actor={"obs_normalization": False}, critic={"obs_normalization": False})
    runner.learn(1)
    with counting() as counts:
        runner.alg.update()
    assert replays[-STEPS:] == [1] * STEPS
    assert counts in ({}, {"graph_launches": STEPS, "syncs": 1 if with_rsl_rl.MAJOR < 6 else 2})


@pytest.mark.parametrize(
    "changes",
    [
        {"settings": {"desired_kl": 1e-4}},
        pytest.param({"actor": {"class_name": Gated}, "critic": {"class_name": "MLPModel"}}),
        pytest.param({"settings": {"schedule": "fixed", "optimizer": "adamw"}}, marks=slow),
        pytest.param({"sizes": TINY._replace(cell="gru", layers=2)}, marks=slow),
    ],
    ids=["adaptive", "a model of the user's", "fixed", "gru"],
)
def test_replays_learn_the_eager_weights(changes, replays):
    assert_replays_equal_eager_steps(training(**changes), replays, 3 * STEPS - 3)


@slow
@pytest.mark.skipif(not hasattr(rsl_rl.algorithms.PPO, "compile"), reason="this rsl_rl lacks it")
def test_compiled_models_are_replayed(replays):
    def train(mode):
        def compile_(runner):
            for role in ("actor", "critic") if mode else ():
                compiled = torch.compile(getattr(runner.alg, role), backend="eager")
                setattr(runner.alg, role, compiled)

        weights, rate = training(then=compile_)(mode)
        return {name.replace("._orig_mod", ""): x for name, x in weights.items()}, rate

    assert_replays_equal_eager_steps(train, replays, 3 * STEPS - 3)


@slow
def test_mixed_precision(replays):
    if not hasattr(on_the_gpu().alg, "use_mixed_precision"):
        pytest.skip("this rsl_rl lacks it")
    train = training(settings={"use_mixed_precision": True})
    assert_replays_equal_eager_steps(train, replays, 3 * STEPS - 3)


@slow
def test_replays_learn_stocks_weights():
    def train(ours):
        runner = on_the_gpu(ours=ours)
        start = with_rsl_rl.weights(runner)
        runner.learn(2)
        return start, with_rsl_rl.weights(runner)

    assert_learns_as_stock(train, tolerance=1e-3)


CHANGES = {
    "a setting": lambda runner: setattr(runner.alg, "entropy_coef", 0.5),
    "a model's number": lambda runner: setattr(runner.alg.actor, "gain", 2.0),
    "a frozen layer": lambda runner: runner.alg.critic.mlp[0].requires_grad_(False),
    "a checkpoint": lambda runner: runner.alg.load(
        on_the_gpu(actor={"class_name": Gated}).alg.save(), None, True
    ),
}


@slow
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_capture_is_followed(name, replays):
    train = training(CHANGES[name], actor={"class_name": Gated})
    assert_replays_equal_eager_steps(train, replays, 3 * STEPS - 7)


@slow
def test_a_hook_is_called_at_every_step():
    runner, fired = on_the_gpu(), []
    runner.learn(1)
    runner.alg.optimizer.register_step_post_hook(lambda *_: fired.append(1))
    with pytest.warns(UserWarning, match="a replay would not call the hook"):
        runner.learn(1)
    assert len(fired) == STEPS


class Own(rsl_rl.algorithms.PPO):
    def update(self):
        self.storage.clear()
        return {} if with_rsl_rl.MAJOR < 6 else ({}, {})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"optimizer": "sgd"}, "Adam or AdamW .* found SGD"),
        ({"class_name": Own}, "expected rsl_rl's own update"),
    ],
)
def test_it_says_once_why_there_is_no_graph(settings, cause):
    sizes = TINY._replace(epochs=1, minibatches=1)
    with pytest.warns(UserWarning, match=f"cannot be a CUDA graph: .*{cause}") as caught:
        on_the_gpu(settings=settings, sizes=sizes).learn(2)
    assert sum("CUDA graph" in str(each.message) for each in caught) == 1
    on_the_gpu(False, settings=settings, sizes=sizes).learn(1)
    with pytest.raises(RuntimeError, match=cause):
        on_the_gpu(True, settings=settings, sizes=sizes).learn(1)


def test_with_several_processes_the_graph_is_cut_around_one_all_reduce(replays, monkeypatch):
    sizes = []

    def with_an_equal_process(tensor):
        sizes.append(tensor.numel())
        tensor.mul_(2)

    def join(runner):
        runner.alg.is_multi_gpu, runner.alg.gpu_world_size = True, 2

    monkeypatch.setattr(torch.distributed, "all_reduce", with_an_equal_process)
    train = training(then=join)
    assert_replays_equal_eager_steps(train, replays, 3 * STEPS - 3, graphs=2)
    assert sum(size > 2 for size in sizes) == 2 * 3 * STEPS


def test_the_checks_before_a_replay_do_not_search_tensordict(monkeypatch):
    counts, init = [], user_code.Values.__init__
    monkeypatch.setattr(
        user_code.Values, "__init__", lambda own, s: counts.append(len(s)) or init(own, s)
    )
    on_the_gpu().learn(1)
    assert 0 < max(counts) < 300
