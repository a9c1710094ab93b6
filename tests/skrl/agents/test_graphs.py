"""Graphed agents equal eager ones: their weights, statistics, actions and random numbers."""

import contextlib
import copy
import functools
import io
import warnings
from unittest import mock

import pytest
import torch
from skrl.resources.schedulers.torch import KLAdaptiveLR

import fastrnn.skrl
from fastrnn import _torch_private
from fastrnn._cli import main
from fastrnn._cli.pendulum import Pendulum
from fastrnn._rl.graphs import variant
from fastrnn.skrl._compat import api
from tests import mock_gpu
from tests.skrl.agents import small_agents
from tests.skrl.environments import Logged
from tests.skrl.graphs import DEVICE, ON_A_GPU, capturing
from tests.skrl.setups import trainer
from tests.skrl.versions import OBSERVATION_SCALER, V1, act, set_training, stock

pytestmark = ON_A_GPU
BRIEFLY = {"ppo": {"mini_batches": 1, "learning_epochs": 2}, "sac": {"learning_starts": 42}}
each_agent = pytest.mark.parametrize("name", ["ppo", "sac"])
slow_on_the_mock = pytest.mark.slow if mock_gpu.RUNNING else ()


class Run:
    """A seeded agent on the pendulum, with episodes that end at random."""

    def __init__(self, name, folder, cuda_graph, kind=None, keywords=None, **cfg):
        torch.manual_seed(0)
        experiment = {"directory": str(folder), "write_interval": 10**6, "checkpoint_interval": 0}
        pendulum = Pendulum(5 if name == "ppo" else 3, DEVICE, 0)
        step = pendulum.step

        def ending(actions):
            observations, rewards, *flags, infos = step(actions)
            return observations, rewards, *(torch.rand_like(rewards) < 0.1 for _ in flags), infos

        pendulum.step = ending
        self.env, ours = Logged(pendulum), getattr(fastrnn.skrl, f"{name.upper()}_RNN")
        kind = kind or functools.partial(ours, cuda_graph=cuda_graph, **keywords or {})
        self.agent = small_agents.build(name, self.env, kind, experiment=experiment, **cfg)
        self.train = trainer(self.env, self.agent, 48).train
        self.optimizer = self.agent.optimizer if name == "ppo" else self.agent.critic_optimizer

    def outcome(self):
        parts = {name: part.state_dict() for name, part in self.agent.checkpoint_modules.items()}
        parts["fastrnn"] = parts["fastrnn"]["log_entropy_coefficient"]
        state = {k: v.get("state", v) if isinstance(v, dict) else v for k, v in parts.items()}
        tags = {tag: data for tag, data in self.agent.tracking_data.items() if "Stats" not in tag}
        return state, tags, self.env.logged("actions"), torch.rand(3, device=DEVICE)


def assert_graphed_equals_eager(name, folder, story, **cfg):
    outcomes = []
    for cuda_graph in (False, True):
        run = Run(name, folder, cuda_graph, **cfg)
        story(run)
        outcomes.append(run.outcome())
    assert_same(*outcomes)


def assert_same(found, expected):
    tolerance = 0 if mock_gpu.RUNNING else 1e-5  # cuBLAS may choose by a tensor's alignment
    torch.testing.assert_close(found, expected, rtol=100 * tolerance, atol=tolerance)


@each_agent
@pytest.mark.parametrize("cfg", [{}, {"mixed_precision": True}], ids=["float32", "mixed"])
def test_training_and_all_its_statistics(tmp_path, replays, name, cfg):
    assert_graphed_equals_eager(name, tmp_path, lambda run: run.train(), **cfg)
    # All but three calls of each variant: statistics, acting, and the update. PPO has two sizes of
    # minibatch. SAC acts with and without a random action.
    calls, variants = {"ppo": (48 + 48 + 18, 4), "sac": (48 + 48 + 24, 4)}[name]
    assert len(replays) == calls - 3 * variants


@pytest.mark.parametrize(("name", "variants"), [("td3", 5), ("ddpg", 4)])
def test_deterministic_agents_with_a_burn_in(tmp_path, replays, name, variants):
    assert_graphed_equals_eager(name, tmp_path, lambda run: run.train(), keywords={"burn_in": 3})
    # TD3's first step leaves the policy's optimizer without a state, so its variant starts over.
    assert len(replays) == 48 + 48 + 24 - 3 * variants - (name == "td3")


@each_agent
def test_final_observations_and_an_evaluation_reach_the_replay(tmp_path, replays, name):
    def story(run):
        step = run.env.env.step

        def with_finals(actions):
            observations, *rest, _ = step(actions)
            return observations, *rest, {"final_obs": observations.flip(1)}

        run.env.env.step = with_finals
        run.train()
        short = Pendulum(2, DEVICE, 1)
        plain = short.step
        short.step = lambda a: (*(r := plain(a))[:3], torch.rand_like(r[1]) < 0.3, {})
        assert fastrnn.skrl.evaluate(run.agent, short, 6).isfinite().all()

    assert_graphed_equals_eager(name, tmp_path, story, **BRIEFLY[name])
    assert replays


def test_demonstrations_and_a_nan_reach_the_replay(tmp_path):
    def story(run):
        run.train()
        memory = run.agent.memory
        for step in range(5):
            memory.add_samples(**{name: x[step].clone() for name, x in memory.tensors.items()})
        step = run.env.env.step

        def failing(actions):
            observations, *rest = step(actions)
            return observations * (torch.nan if len(run.env.log) == 60 else 1), *rest

        run.env.env.step = failing
        with pytest.warns(match="NaN"):
            run.train()

    assert_graphed_equals_eager("sac", tmp_path, story, learning_starts=36)


def test_the_critics_states_advance_in_a_graph(tmp_path, replays):
    starts = []
    for cuda_graph in (False, True):
        run = Run("sac", tmp_path, cuda_graph, learning_starts=999, random_timesteps=0)
        trainer(run.env, run.agent, 81).train()
        starts.append(run.agent._memory.replay._states)
    assert_same(*starts)
    assert len(replays) == 2 * (81 - 3) + 5 - 3  # acting and statistics, and then the critics


def test_what_a_scheduler_sets_reaches_the_next_step_of_the_same_update(tmp_path):
    class Momentum(torch.optim.lr_scheduler.ExponentialLR):
        def get_lr(self):
            if self.last_epoch == 6:
                self.optimizer.param_groups[0]["betas"] = 0.5, 0.999
            return super().get_lr()

    def story(run):
        run.agent.critic_scheduler = Momentum(run.optimizer, 0.9)
        run.train()

    assert_graphed_equals_eager("sac", tmp_path, story, gradient_steps=8, learning_starts=47)


def test_a_kl_stop_and_an_adaptive_rate(tmp_path, replays):
    steps = []

    def story(run):
        run.agent.scheduler = KLAdaptiveLR(run.optimizer, kl_threshold=2e-3)
        run.train()
        run.train()
        steps.append(int(run.optimizer.state_dict()["state"][0]["step"]))

    assert_graphed_equals_eager("ppo", tmp_path, story, kl_threshold=2e-3)
    assert 12 < steps[0] < 36
    assert 2 in replays


def test_a_changing_lambda_reaches_the_replay_with_no_new_capture(tmp_path, replays):
    def story(run):
        step = run.env.env.step

        def changing(actions):
            api.set_gae_lambda(
                run.agent.cfg, 0.9 * api.read_configuration(run.agent.cfg)["gae_lambda"]
            )
            return step(actions)

        run.env.env.step = changing
        run.train()

    Run("ppo", tmp_path, True).train()
    with_a_constant_one = len(replays)
    assert_graphed_equals_eager("ppo", tmp_path, story)
    assert len(replays) == 2 * with_a_constant_one


def set_rate(run):
    run.optimizer.param_groups[0]["lr"] = 0.05


def update_scaler(run):
    scaler = run.agent.checkpoint_modules[OBSERVATION_SCALER]
    scaler(torch.linspace(0, 9, 2000, device=DEVICE).view(-1, 2), train=True)


def change_setting(run):
    cfg = run.agent.cfg if V1 else vars(run.agent.cfg)
    cfg["grad_norm_clip"] = 1e-3


def change_model(run):
    run.agent.policy.encoder[1].alpha = 0.5


def replace_weight(run):
    layer = run.agent.policy.head[0]
    layer.weight.data = layer.weight.data / 2


def freeze_layer(run):
    run.agent.policy.encoder.requires_grad_(False)


def play(run):
    set_training(run.agent, False)
    with torch.inference_mode():
        for rows in (2,) * 6 + (7,):
            act(run.agent, torch.ones(rows, 2, device=DEVICE))


CHANGES = set_rate, update_scaler, change_setting, change_model, replace_weight, freeze_layer, play


@each_agent
def test_changes_reach_the_replay(tmp_path, monkeypatch, name):
    monkeypatch.setattr(variant, "_CALLS_TO_PAY", 0)  # or such short runs would stay eager

    def story(run):
        run.train()
        again = run.train.__self__
        (again.cfg if V1 else vars(again.cfg))["timesteps"] = again.timesteps = 32
        for change in CHANGES:
            change(run)
            run.train()

    assert_graphed_equals_eager(
        name, tmp_path, story, **{"learning_epochs": 2} if name == "ppo" else {}
    )


@each_agent
@pytest.mark.parametrize("theirs", [False, pytest.param(True, marks=slow_on_the_mock)])
@pytest.mark.filterwarnings("ignore:.*lacks")
def test_a_loaded_checkpoint_reaches_the_replay(tmp_path, name, theirs):
    cfg = {"random_timesteps": 0} if name == "sac" else {"mini_batches": 1}
    saver, file = Run(name, tmp_path, False, stock(name) if theirs else None, **cfg), io.BytesIO()
    saver.train()
    saver.agent.save(file)

    def story(run):
        run.train()
        run.agent.load(io.BytesIO(file.getvalue()))
        run.train()

    assert_graphed_equals_eager(name, tmp_path, story)


def test_a_late_hook_on_an_agents_optimizer_hears_of_every_step(tmp_path):
    run, heard = Run("ppo", tmp_path, "auto", **BRIEFLY["ppo"]), []
    run.train()
    run.optimizer.register_step_post_hook(lambda *_: heard.append(1))
    with pytest.warns(match="hook"):
        run.train()
    assert len(heard) == 3 * 2


def test_what_act_returns_is_the_callers(tmp_path, replays):
    agent = Run("ppo", tmp_path, True).agent
    set_training(agent, False)
    returned, copies = [], []
    for _ in range(7):
        returned.append(act(agent, torch.ones(5, 2, device=DEVICE)))
        copies.append(copy.deepcopy(returned[-1]))
    assert len(replays) == 4
    torch.testing.assert_close(returned, copies, rtol=0, atol=0)
    assert not returned[-1][0].equal(returned[-2][0])


def running_out_in_capture(owner, method, after):
    """Through no hook, which would keep the function from a capture."""
    plain = getattr(owner, method)

    @functools.wraps(plain)
    def failing(*arguments, **keywords):
        returned = plain(*arguments, **keywords) if after or not capturing() else None
        if capturing() and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("no room")
        return returned

    return mock.patch.object(owner, method, failing)


def in_the_optimizer(run):
    return running_out_in_capture(torch.optim.Adam, "step", after=False)


def between_two_optimizers(run):
    return running_out_in_capture(torch.optim.Adam, "step", after=True)


def once_the_scaler_has_new_buffers(run):
    scaler = run.agent.checkpoint_modules[OBSERVATION_SCALER]
    return running_out_in_capture(scaler, "forward", after=True)


@pytest.mark.parametrize(
    "fail", [in_the_optimizer, between_two_optimizers, once_the_scaler_has_new_buffers]
)
def test_a_capture_that_fails_leaves_the_agent_whole(tmp_path, fail):
    outcomes = []
    for mode in ("auto", False):
        # Without clipping, the optimizer itself divides by the loss's scale.
        cfg = {"mixed_precision": True, "grad_norm_clip": 0, "learning_starts": 42}
        run = Run("sac", tmp_path, mode, **cfg)
        run.agent.scaler = torch.amp.GradScaler(DEVICE.type, init_scale=4.0)
        with fail(run), pytest.warns(match="no room") if mode else contextlib.nullcontext():
            run.train()
        outcomes.append(run.outcome())
    assert_same(*outcomes)


def test_a_model_that_reads_its_mask_trains_eagerly_after_one_warning(tmp_path, replays):
    def reading(compute):
        def read_and_compute(inputs, role=""):
            inputs.get("terminated", inputs["rnn"][0]).nonzero()  # as a segment loop does
            return compute(inputs, role)

        return read_and_compute

    outcomes = []
    for mode in ("auto", False):
        run = Run("ppo", tmp_path, mode, **BRIEFLY["ppo"])
        run.agent.policy.compute = reading(run.agent.policy.compute)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run.train()
        assert ["test_graphs.py" in str(each.message) for each in caught] == [True] * bool(mode)
        outcomes.append(run.outcome())
    assert_same(*outcomes)


def test_without_torchs_private_trees_an_agent_trains_eagerly(tmp_path, monkeypatch):
    outcomes = []
    monkeypatch.setattr(_torch_private, "pytree", None)
    monkeypatch.setattr(_torch_private, "MISSING", ["utils._pytree"])
    for mode in ("auto", False):
        run = Run("ppo", tmp_path, mode, **BRIEFLY["ppo"])
        with pytest.warns(match="runs eagerly") if mode else contextlib.nullcontext():
            run.train()
        outcomes.append(run.outcome())
    assert_same(*outcomes)


def test_a_copy_of_an_agent_has_no_graphs(tmp_path):
    run = Run("sac", tmp_path, True, learning_starts=999)
    run.train()
    assert run.agent._graphs._functions
    assert not copy.deepcopy(run.agent._graphs)._functions


@pytest.mark.slow
@pytest.mark.skipif(mock_gpu.RUNNING, reason="the mock would take hours")
@pytest.mark.parametrize(("name", "target"), [("ppo", -250), ("sac", -200)])
def test_learns_the_pendulum(tmp_path, capsys, replays, name, target):
    main(["train", "--agent", name, "--device", "cuda", "--out", str(tmp_path)])
    assert float(capsys.readouterr().out.split()[-1]) > target
    assert replays
