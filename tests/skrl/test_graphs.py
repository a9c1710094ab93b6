"""Graphed agents equal eager ones: as CUDA graphs on a GPU, and on a tape of ops elsewhere."""

import contextlib
import copy
import dataclasses
import io
import warnings

import pytest
import torch
from skrl.resources.schedulers.torch import KLAdaptiveLR

from fastrnn._cli import recipe, tasks
from fastrnn.skrl import PPO_RNN, SAC_RNN, _graphs
from fastrnn.skrl._graphs import Graphs, recording
from fastrnn.skrl._graphs.conditions import Conditions
from fastrnn.skrl._graphs.watch import Watch
from tests.oracle import GPU
from tests.skrl import tape
from tests.skrl.environments import Logged, Noise
from tests.skrl.models import ByHand, policy, value
from tests.skrl.setups import make_agent, trainer
from tests.skrl.versions import OBSERVATION_SCALER, V1, act, stock

pytestmark = pytest.mark.device
DEVICE = torch.device("cuda" if GPU else "cpu")
SMALL = {
    "ppo": dataclasses.replace(recipe.PPO, environments=5, timesteps=160, hidden=8).but(
        rollouts=16, learning_epochs=3, mini_batches=2
    ),
    "sac": dataclasses.replace(recipe.SAC, environments=3, timesteps=64, hidden=8).but(
        batch_size=3, learning_starts=24, random_timesteps=6, grad_norm_clip=0.5
    ),
}
each_agent = pytest.mark.parametrize("name", SMALL)


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Lists, for each replay of a whole function, how many graphs it has."""
    found, replay = [], recording.Recording.replay
    monkeypatch.setattr(
        recording.Recording, "replay", lambda self: found.append(len(self.graphs)) or replay(self)
    )
    with contextlib.nullcontext() if GPU else tape.installed():
        yield found


class Run:
    """A seeded agent on the pendulum, with episodes that end at random."""

    def __init__(self, name, folder, cuda_graph, kind=None, **cfg):
        torch.manual_seed(0)
        experiment = {"directory": str(folder), "write_interval": 10**6, "checkpoint_interval": 0}
        chosen = SMALL[name].but(experiment=experiment, **cfg)
        pendulum = tasks.make(None, chosen.environments, DEVICE, seed=0)
        step = pendulum.step

        def ending(actions):
            observations, rewards, *flags, infos = step(actions)
            return observations, rewards, *(torch.rand_like(rewards) < 0.1 for _ in flags), infos

        pendulum.step = ending
        self.env, ours = Logged(pendulum), {"ppo": PPO_RNN, "sac": SAC_RNN}[name]
        kind = kind or (lambda **arguments: ours(**arguments, cuda_graph=cuda_graph))
        self.agent = recipe.build(chosen, self.env, kind)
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
    tolerance = 1e-5 if GPU else 0  # cuBLAS may choose by a tensor's alignment
    torch.testing.assert_close(*outcomes, rtol=100 * tolerance, atol=tolerance)


@each_agent
@pytest.mark.parametrize("cfg", [{}, {"mixed_precision": True}], ids=["float32", "mixed"])
def test_training_and_all_its_statistics(tmp_path, replays, name, cfg):
    assert_graphed_equals_eager(name, tmp_path, lambda run: run.train(), **cfg)
    # All but three calls of each life: statistics, acting, and the update. PPO has two sizes of
    # minibatch, and SAC acts with and without a random action.
    calls, lives = {"ppo": (48 + 48 + 18, 4), "sac": (48 + 48 + 24, 4)}[name]
    assert len(replays) == calls - 3 * lives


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
    run.agent._evaluate()
    with torch.inference_mode():
        for rows in (2,) * 6 + (7,):
            act(run.agent, torch.ones(rows, 2, device=DEVICE))


CHANGES = set_rate, update_scaler, change_setting, change_model, replace_weight, freeze_layer, play


@each_agent
def test_changes_reach_the_replay(tmp_path, monkeypatch, name):
    monkeypatch.setattr(_graphs, "_CALLS_TO_PAY", 0)  # or such short lives would stay eager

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
@pytest.mark.parametrize("theirs", [False, True])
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


def test_what_act_returns_is_the_callers(tmp_path, replays):
    agent = Run("ppo", tmp_path, True).agent
    agent._evaluate()
    returned, copies = [], []
    for _ in range(7):
        returned.append(act(agent, torch.ones(5, 2, device=DEVICE)))
        copies.append(copy.deepcopy(returned[-1]))
    assert len(replays) == 4
    torch.testing.assert_close(returned, copies, rtol=0, atol=0)
    assert not returned[-1][0].equal(returned[-2][0])


class Faulty(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(3, device=DEVICE)
        self.total, self.calls, self._calls = torch.zeros(3, device=DEVICE), 0, 0

    def sound(self, x):
        noise = torch.rand_like(x[0])
        noise[0] = 1
        return self.total.add_(self.norm(x)[0] + noise).clone()

    def reads(self, x):
        return self.sound(x) * x.max().item()

    def selects(self, x):
        return self.sound(x) + x[x > 0].sum()

    def uploads(self, x):
        return self.sound(x) + torch.tensor([1.0, 2, 3], device=DEVICE)

    def counts(self, x):
        self.calls += 1
        return self.sound(x) * (self.calls > 6)

    def counts_in_private(self, x):
        self._calls += 1
        return self.sound(x) * self._calls

    def rebinds(self, x):
        self.total = self.total + x[0]
        return self.total

    def differs_in_capture(self, x):
        return self.sound(x) + float(capturing())

    def fails_in_capture(self, x):
        return self.sound(x) + (x.sum().item() if capturing() else 0)


def capturing():
    if GPU:
        return torch.cuda.is_current_stream_capturing()
    return isinstance(torch.utils._python_dispatch._get_current_dispatch_mode(), tape.Tape)


def live_through(method, mode):
    torch.manual_seed(0)
    model, graphs = Faulty(), Graphs(mode, DEVICE)

    def conditions():
        held = Conditions()
        held.add_modules([model])
        return held

    function = torch.no_grad()(getattr(model, method))
    results = [
        graphs.run("it", conditions, function, torch.randn(4, 3, device=DEVICE)) for _ in range(9)
    ]
    return results, model.state_dict(), model.total


def test_a_trial_leaves_state_and_random_numbers_as_they_were(replays):
    torch.testing.assert_close(*(live_through("sound", m) for m in (True, False)), rtol=0, atol=0)
    assert len(replays) == 6


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("reads", r"test_graphs.py:\d+ reads from the device"),
        ("selects", "reads from the device"),
        ("uploads", "from the host's data|between devices|waits for the device"),
        ("counts", "each call sets 'calls' anew"),
        ("counts_in_private", r"mul.* at .*test_graphs.py:\d+ gets another number"),
        ("rebinds", "add.* gets another number or tensor"),
        ("differs_in_capture", "first replay differs"),
        ("fails_in_capture", "capture failed with"),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_after_one_warning(replays, method, cause):
    with pytest.warns(match=cause) as caught:
        found = live_through(method, "auto")
    assert (sum("CUDA graph" in str(each.message) for each in caught), replays) == (1, [])
    torch.testing.assert_close(found, live_through(method, False), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=cause):
        live_through(method, True)


@pytest.mark.parametrize(
    "work", [lambda: torch.rand(()), torch.zeros(()).neg_], ids=["draws", "keeps"]
)
def test_the_hosts_own_work_is_an_obstacle(work):
    watch = Watch(torch.device("cuda"))
    watch.run(lambda: torch.ones(()) * 2)  # a constant is the same in every replay
    assert watch.obstacle is None
    watch.run(work)
    assert "not on cuda" in watch.obstacle


def test_captures_stop_while_a_setting_keeps_changing(replays):
    graphs, x = Graphs(True, DEVICE), torch.ones(2, device=DEVICE)
    for factor in range(8):
        replays.clear()
        for _ in range(10):
            assert graphs.run("it", Conditions, torch.mul, x, factor)[0] == factor
    assert not replays
    for _ in range(20):
        graphs.run("it", Conditions, torch.mul, x, factor)
    assert replays


def test_a_capture_that_fails_between_two_optimisers_leaves_mixed_precision_whole(tmp_path):
    def run_out(*_):
        if capturing():
            raise torch.OutOfMemoryError("no room")

    runs = []
    for mode in ("auto", False):
        runs.append(Run("sac", tmp_path, mode, mixed_precision=True))
        runs[-1].optimizer.register_step_post_hook(run_out)
        with pytest.warns(match="no room") if mode else contextlib.nullcontext():
            runs[-1].train()
    torch.testing.assert_close(*(run.agent.policy.state_dict() for run in runs))


@pytest.mark.skipif(GPU, reason="the hand-written models are on the CPU")
def test_a_segment_loop_trains_eagerly_after_one_warning():
    results = []
    for mode in ("auto", False):
        torch.manual_seed(0)
        env, cfg = Noise(), {"rollouts": 8, "mini_batches": 2}
        models = {"policy": policy(env, ByHand), "value": value(env, ByHand)}
        agent = make_agent(PPO_RNN, env, models, 8, cfg, cuda_graph=mode)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer(env, agent, 16).train()
        assert ["models.py" in str(each.message) for each in caught] == [True] * bool(mode)
        results.append(agent.policy.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_copy_of_an_agent_has_no_graphs(tmp_path):
    run = Run("sac", tmp_path, True)
    run.train()
    assert run.agent._graphs._lives
    assert not copy.deepcopy(run.agent._graphs)._lives


@pytest.mark.slow
@pytest.mark.skipif(not GPU, reason="needs a GPU: the tape would take minutes")
@pytest.mark.parametrize(("name", "target"), [("ppo", -250), ("sac", -200)])
def test_learns_the_pendulum(name, target):
    torch.manual_seed(0)
    chosen, kind = recipe.FOR_THE_PENDULUM[name], {"ppo": PPO_RNN, "sac": SAC_RNN}[name]
    env = tasks.make(None, chosen.environments, DEVICE, seed=0)
    agent = recipe.build(chosen, env, lambda **arguments: kind(**arguments, cuda_graph=True))
    tasks.train(agent, env, chosen.timesteps, quiet=True)
    assert tasks.evaluate(agent, tasks.make(None, 200, DEVICE, seed=1)) > target
