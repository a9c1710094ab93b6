"""Our gradient steps beside rsl_rl's, from rsl_rl 5 on. On the CPU they run eagerly."""

import copy
import inspect

import pytest
import rsl_rl.algorithms
import torch

from benchmarks.frameworks import with_rsl_rl
from fastrnn.rsl_rl._versions import losses
from tests.frameworks.checks import SMALL, Reads, assert_declines, assert_learns_as_stock
from tests.frameworks.rsl_rl_runs import build, training

pytestmark = pytest.mark.filterwarnings("error:fastrnn leaves")


def reads(runner):
    """Of an update after the first."""
    runner.learn(1)
    with Reads() as mode:
        runner.alg.update()
    return mode.count


OPTIONS = {
    "a rate that falls to its least": {
        "desired_kl": 1e-7,
        "learning_rate": 3e-3,
        "num_learning_epochs": 4,
        "gamma": 0.9,
    },
    "a rate that rises to its most": {"desired_kl": 10.0},
    "a rate that does both": {"desired_kl": 1e-3, "learning_rate": 5e-3, "clip_param": 0.02},
    "a fixed rate": {"schedule": "fixed", "use_clipped_value_loss": False, "max_grad_norm": 0.1},
    "no target": {"desired_kl": None, "optimizer": "adamw", "entropy_coef": 0.5},
    "normalised minibatches": {"normalize_advantage_per_mini_batch": True},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_our_steps_learn_and_log_what_rsl_rls_do_with_one_read(name):
    runners, logs = {}, {False: [], True: []}

    def train(ours):
        runner = runners[ours] = build(ours, settings=OPTIONS[name])
        start, alg, update = with_rsl_rl.weights(runner), runner.alg, runner.alg.update

        def logged():
            result = update()
            logs[ours].append([result, alg.learning_rate, alg.optimizer.param_groups[0]["lr"]])
            return result

        alg.update = logged
        runner.learn(3)
        del alg.update
        return start, with_rsl_rl.weights(runner)

    assert_learns_as_stock(train)
    torch.testing.assert_close(logs[True], logs[False], rtol=1e-4, atol=1e-6)
    assert [log[1:] for log in logs[True]] == [log[1:] for log in logs[False]]
    assert list(losses(logs[True][0][0])) == list(losses(logs[False][0][0]))
    assert reads(runners[True]) == (1 if with_rsl_rl.MAJOR < 6 else 2)  # 6 logs the deviation


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HeteroscedasticGaussianDistribution", "BetaDistribution"])
def test_other_distributions(name):
    if not hasattr(rsl_rl.modules, name):
        pytest.skip("this rsl_rl lacks it")
    assert_learns_as_stock(
        lambda ours: training(actor={"distribution_cfg": {"class_name": name}})(ours)
    )


@pytest.mark.parametrize(
    "changes",
    [{"settings": {"optimizer": "sgd"}}, {"sizes": SMALL._replace(minibatches=6)}],
    ids=["another optimizer", "one row"],
)
def test_what_we_do_not_restate_keeps_rsl_rls_steps(changes):
    assert_learns_as_stock(training(**changes), tolerance=1e-4)
    assert reads(build(True, **changes)) > 4 * 3


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("1.0 + self.clip_param", "1.0 + 2 * self.clip_param", "gradients"),
        ("self.learning_rate * 1.5", "self.learning_rate * 1.2", "learning rates"),
        ("critic.parameters(), self.max_grad_norm", "critic.parameters(), 1e3", "gradients"),
        ("+= value_loss.item()", "+= value_loss.item() / 2", "logged values"),
        ("self.optimizer.step()", "self.optimizer.step(); torch.rand(1)", "random numbers"),
        (
            "self.optimizer.step()",
            "self.optimizer.step(); self.actor.mlp[0].bias.data.add_(1e-7)",
            "weights",
        ),
    ],
)
def test_a_version_with_another_step_keeps_its_own(old, new, found, monkeypatch):
    module = rsl_rl.algorithms.ppo
    source, names = inspect.getsource(module), {"__name__": module.__name__}
    assert old in source
    exec(compile(source.replace(old, new), module.__file__, "exec"), names)
    monkeypatch.setattr(module.PPO, "update", names["PPO"].update)
    assert_declines(training(), f"the gradient steps .* found other {found}", tolerance=1e-5)


def test_the_comparison_fires_no_hook_of_the_optimizer():
    runner, steps = build(True), []
    runner.alg.optimizer.register_step_post_hook(lambda *_: steps.append(1))
    runner.learn(1)
    assert len(steps) == SMALL.epochs * SMALL.minibatches


@pytest.mark.parametrize("saved_by_us", [True, False])
def test_training_resumes_both_ways_with_the_optimizers_state(saved_by_us, tmp_path):
    def train(ours):
        saver, loader = build(ours and saved_by_us), build(ours and not saved_by_us)
        start = with_rsl_rl.weights(saver)
        saver.learn(1)
        loader.learn(1)
        saver.save(tmp_path / "model.pt")
        for name, buffer in list(loader.alg.actor.named_buffers()):  # 5.0 cannot load into its own
            for model in (loader.alg.actor, loader.alg.critic):
                setattr(model.obs_normalizer, name.rpartition(".")[2], buffer.clone())
        loader.load(tmp_path / "model.pt")
        groups.append(loader.alg.optimizer.state_dict()["param_groups"])
        loader.learn(1)
        return start, with_rsl_rl.weights(loader)

    groups = []
    assert_learns_as_stock(train)
    assert groups[0] == groups[1]


@pytest.mark.parametrize("our_runner", [True, False])
def test_the_switch_is_a_key_of_the_algorithm(our_runner):
    named = {} if our_runner else {"class_name": "fastrnn.rsl_rl:PPO"}
    runner = build(our_runner, settings=named | {"cuda_graph": False})
    assert runner.cfg["algorithm"]["cuda_graph"] is False
    with pytest.raises(RuntimeError, match="expected a CUDA device for CUDA graphs, found cpu"):
        build(our_runner, settings=named | {"cuda_graph": True})
    with pytest.raises(ValueError, match="'auto', True or False, found 'off'"):
        build(our_runner, settings=named | {"cuda_graph": "off"})


@pytest.mark.slow
def test_an_algorithm_may_be_copied_after_an_update():
    runner = build(True)
    runner.learn(1)
    runner.alg.actor.distribution._distribution = None  # rsl_rl's, which torch does not copy
    twin = copy.deepcopy(runner.alg)
    assert twin.update() == runner.alg.update()
    torch.testing.assert_close(twin.actor.state_dict(), runner.alg.actor.state_dict())
