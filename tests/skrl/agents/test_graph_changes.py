"""Whatever changes after a capture, calls go on giving what eager ones give."""

import gc
import itertools
import os
import types
import warnings

import numpy as np
import pytest
import sympy
import torch
from torch import nn

from fastrnn._cli.pendulum import Pendulum
from fastrnn._rl import graphs as module
from fastrnn._rl.graphs import Graphs
from fastrnn._rl.graphs.conditions import Conditions
from fastrnn._rl.graphs.user_code import UserCode
from fastrnn._rl.graphs.watch import Watch
from tests.processes import python
from tests.skrl.agents.test_graphs import BRIEFLY, assert_graphed_equals_eager
from tests.skrl.graphs import DEVICE, ON_A_GPU

pytestmark = [*ON_A_GPU, pytest.mark.filterwarnings("error:.*(CUDA graph|AccumulateGrad)")]
SCALE, SHIFTS = 1.0, [0.0]


def scale():
    return SCALE


class Model(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.dense = nn.Linear(3, 3, device=DEVICE)
        self.mask, self.spare = torch.ones(3, device=DEVICE), torch.zeros(3, device=DEVICE)
        self.parts = {"masks": [torch.ones(3, device=DEVICE)]}
        self.options, self._kind = types.SimpleNamespace(noise=0.0), "sum"
        self.factors, self.extra, self.unread = np.ones(2), None, []
        self.optimizer = torch.optim.SGD(self.dense.parameters(), 0.01)
        offset = 0.0

        def set_offset(value):
            nonlocal offset
            offset = value

        self.offset, self.set_offset = lambda: offset, set_offset

    def forward(self, x):
        self.features = self.dense(x).tanh() * self.mask * self.parts["masks"][0]
        y = self.features * scale() * self.gain * float(self.factors[1]) + sum(SHIFTS)
        y = y + self.options.noise + self.offset() + float(os.environ.get("UNSEEN", 0))
        return getattr(y if self.extra is None else y + self.extra, self._kind)(0)

    def step(self, x):
        with torch.enable_grad():
            self.optimizer.zero_grad()
            y = self(x)
            y.square().sum().backward()
        self.optimizer.step()
        return y.detach()


def calls(graphs, model, count):
    inputs = torch.linspace(-1, 1, 6 * count, device=DEVICE).view(count, 2, 3)
    return [graphs.call("it", Conditions, model.step, x) for x in inputs]


def twos():
    return torch.full((3,), 2.0, device=DEVICE)


CHANGES = {
    "a rebound tensor": lambda model, patch: setattr(model, "mask", twos()),
    "two tensors swapped": lambda m, patch: vars(m).update(mask=m.spare, spare=m.mask),
    "a tensor's new memory": lambda model, patch: setattr(model.mask, "data", twos()),
    "a tensor in a list": lambda model, patch: model.parts["masks"].insert(0, twos()),
    "a tensor for None": lambda model, patch: setattr(model, "extra", twos()),
    "a helper's global": lambda model, patch: patch.setitem(globals(), "SCALE", 2.0),
    "a global list": lambda model, patch: SHIFTS.append(0.5),
    "a class's attribute": lambda model, patch: patch.setattr(Model, "gain", 2.0),
    "an attribute over a class's": lambda model, patch: setattr(model, "gain", 2.0),
    "a nested object": lambda model, patch: setattr(model.options, "noise", 0.5),
    "a private string": lambda model, patch: setattr(model, "_kind", "mean"),
    "an array": lambda model, patch: model.factors.fill(2),
    "a closure": lambda model, patch: model.set_offset(0.5),
    "a replaced layer": lambda model, patch: setattr(model, "dense", Model().dense),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_reaches_the_very_next_call(replays, change):
    outcomes = []
    for mode in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(globals(), "SHIFTS", [0.0])
            graphs, model = Graphs(mode, DEVICE), Model()
            found = calls(graphs, model, 5)
            CHANGES[change](model, patch)
            outcomes.append(found + calls(graphs, model, 6))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert len(replays) == 2 + 2  # it is captured again


def test_what_the_call_does_not_read_may_change(replays):
    graphs, model = Graphs(True, DEVICE), Model()
    for _ in range(8):
        calls(graphs, model, 1)
        model.unread.append(None)
        model.spare, model.options.noise = twos(), float("0")
    assert len(replays) == 5


def test_the_search_stops_within_a_large_library():
    def step(x):
        return x * (sympy.simplify("2") if x is None else SCALE)

    watch = Watch(DEVICE)
    watch.observe(lambda: step(twos()))
    names = [slot.name for slot in UserCode(watch.callers, step).inputs]
    assert {"SCALE", "simplify"} <= set(names)
    assert len(names) < 20_000


HOOKS = {
    "forward": lambda model, hook: model.dense.register_forward_hook(hook),
    "before forward": lambda model, hook: model.register_forward_pre_hook(hook),
    "of all modules": lambda model, hook: nn.modules.module.register_module_forward_hook(hook),
    "backward": lambda model, hook: model.dense.register_full_backward_hook(hook),
    "gradient": lambda model, hook: model.dense.bias.register_hook(hook),
    "accumulated": lambda model, hook: model.dense.bias.register_post_accumulate_grad_hook(hook),
    "optimizer": lambda model, hook: model.optimizer.register_step_post_hook(hook),
}


@pytest.mark.parametrize("earlier_calls", [0, 5])
@pytest.mark.parametrize("kind", HOOKS)
def test_hooks_fire_at_every_call_and_graphs_return_without_them(replays, kind, earlier_calls):
    graphs, model, fired = Graphs("auto", DEVICE), Model(), []
    calls(graphs, model, earlier_calls)
    replays.clear()
    with HOOKS[kind](model, lambda *_: fired.append(kind)), pytest.warns(match="hook") as caught:
        calls(graphs, model, 6)
    assert (len(fired), replays) == (6 * (1 + (kind == "of all modules")), [])
    assert sum("CUDA graph" in str(each.message) for each in caught) == 1
    calls(graphs, model, 6)
    assert replays


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_torchs_own_hooks_are_captured(replays):
    model = Model()
    with torch.no_grad():
        nn.utils.weight_norm(model.dense)
    calls(Graphs(True, DEVICE), model, 5)
    assert len(replays) == 2


def test_a_replay_leaves_what_an_eager_call_leaves():
    outcomes = []
    for mode in (True, False):
        graphs, model, left = Graphs(mode, DEVICE), Model(), []
        for step in range(12):
            x = torch.full((2 + step % 2, 3), step / 9, device=DEVICE)
            graphs.call("it", Conditions, model.step, x)
            graphs.call("another", Conditions, lambda x: (x + 1).exp().sin(), x)
            left.append((model.features.detach().clone(), model.dense.weight.grad.clone()))
        outcomes.append(left)
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@pytest.fixture
def clock(monkeypatch):
    """It moves by a second whenever it is read, and by what a test adds."""
    now = types.SimpleNamespace(seconds=0)

    def read():
        now.seconds += 1
        return now.seconds

    monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=read))
    return now


def test_checks_recur_at_under_a_hundredth_of_the_time_and_change_nothing(replays, clock):
    graphs, model, found = Graphs(True, DEVICE), Model(), []
    for _ in range(40):
        found += calls(graphs, model, 1)
        clock.seconds += 100
    eager, model = Graphs(False, DEVICE), Model()
    torch.testing.assert_close(found, [calls(eager, model, 1)[0] for _ in found], rtol=0, atol=0)
    assert 3 < 40 - len(replays) < clock.seconds / 100


def test_a_later_check_finds_what_nothing_else_sees(replays, clock, monkeypatch):
    graphs, model = Graphs("auto", DEVICE), Model()
    calls(graphs, model, 5)
    monkeypatch.setenv("UNSEEN", "50")
    clock.seconds += 10**6
    with pytest.warns(match="has come to differ"):
        assert calls(graphs, model, 5)[0].min() > 90
    assert len(replays) == 2


def test_a_refused_function_keeps_to_the_stream_of_its_gradients():
    def step(x):
        return model.step(x) * x.sum().item()

    graphs, model = Graphs("auto", DEVICE), Model()
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(4):
                graphs.call("it", Conditions, step, torch.ones(2, 3, device=DEVICE))
    finally:
        torch.set_warn_always(False)
    assert ["reads from the device" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("name", BRIEFLY)
def test_an_agent_under_a_default_device(tmp_path, monkeypatch, replays, name):
    def reset(pendulum, plain=Pendulum.reset):
        with torch.device("cpu"):  # where it draws
            return plain(pendulum)

    monkeypatch.setattr(Pendulum, "reset", reset)
    with torch.device(DEVICE):
        assert_graphed_equals_eager(name, tmp_path, lambda run: run.train(), **BRIEFLY[name])
    assert len(replays) > 48


@pytest.mark.parametrize("name", ["ppo", pytest.param("sac", marks=pytest.mark.slow)])
def test_an_agent_follows_a_rebound_mask_and_calls_a_later_hook(tmp_path, name):
    warnings.filterwarnings("ignore", ".*would not call the hook")
    calls = []

    def story(run):
        policy, steps = run.agent.policy, []
        policy.mask, plain = torch.ones(8, device=DEVICE), policy.encoder.forward
        policy.encoder.forward = lambda x: plain(x) * policy.mask
        run.train()
        policy.mask = torch.linspace(0, 1, 8, device=DEVICE)
        run.optimizer.register_step_post_hook(lambda *_: steps.append(None))
        run.train()
        calls.append(len(steps))

    assert_graphed_equals_eager(name, tmp_path, story, **BRIEFLY[name])
    assert calls[0] == calls[1] > 0


def free_workspaces():
    """As `torch.compile` does around each graph of its own."""
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    torch.cuda.empty_cache()


def test_graphs_outlast_the_workspaces_of_cublas(replays):
    outcomes = []
    for mode in (True, False):
        pairs, found = [], []
        for _ in range(2):
            pairs.append((Graphs(mode, DEVICE), Model()))
            found += calls(*pairs[-1], 5)
            free_workspaces()
            found += [y for pair in pairs for y in calls(*pair, 1)]
        outcomes.append(found)
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert len(replays) == 7


def test_workspaces_that_are_freed_within_a_call_are_never_captured_elsewhere():
    def step(x):
        if next(count) == 3:  # the eager call of the comparison
            torch._C._cuda_clearCublasWorkspaces()
        return model.step(x)

    graphs, model, count, x = Graphs("auto", DEVICE), Model(), itertools.count(), twos()[None]
    warnings.filterwarnings("ignore", ".*frees cuBLAS's workspaces")  # before torch 2.14
    for _ in range(5):
        graphs.call("it", Conditions, step, x)
    free_workspaces()
    assert graphs.call("it", Conditions, step, x).isfinite().all()


def test_a_users_earlier_graph_keeps_its_workspace():
    x, stream, graph = torch.ones(4, 4, device=DEVICE), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        x @ x
    with torch.cuda.graph(graph, stream=stream):
        y = x @ x
    calls(Graphs(True, DEVICE), Model(), 5)
    torch.cuda.empty_cache()
    graph.replay()
    assert y.eq(4).all()


@pytest.mark.slow
def test_graphs_outlast_a_function_that_is_compiled_to_graphs():
    code = """if True:
        import torch
        from tests.skrl.agents.test_graph_changes import DEVICE, Graphs, Model, calls
        graphs, model = Graphs(True, DEVICE), Model()
        calls(graphs, model, 5)
        compiled = torch.compile(lambda x: (x @ x).sin(), backend="cudagraphs")
        for _ in range(3):
            compiled(torch.ones(4, 4, device=DEVICE))
        torch.cuda.empty_cache()
        print(bool(calls(graphs, model, 1)[0].isfinite().all()))
        """
    assert python("-c", code).stdout.strip() == "True"
