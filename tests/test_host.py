"""The eager call's short way to a kernel, and the calls that must not take it."""

import gc
import sys
import traceback

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import fastrnn
from tests.oracle import ALL_CELLS, by_episode, device_of, pair, state

pytestmark = pytest.mark.parametrize("cell", ALL_CELLS)


@pytest.fixture
def x():
    return torch.randn(5, 3, 4)


@pytest.fixture
def done():
    return torch.rand(5, 3) < 0.3


@pytest.mark.parametrize("gradients", [False, True])
def test_a_masked_step_makes_few_python_calls_and_only_allocates(cell, x, done, gradients):
    layer, arguments = pair(cell)[0], (x[:1], state(cell, 1, 3, 6), done[:1])
    calls = []

    def count(frame, event, argument):
        calls.extend([frame.f_code.co_name] * (event == "call"))

    with torch.set_grad_enabled(gradients):
        layer(*arguments)
        gc.collect()  # now, or its callbacks might be counted
        sys.setprofile(count)
        layer(*arguments)
        sys.setprofile(None)
        with torch.profiler.profile() as profile:
            layer(*arguments)
    assert 0 < len(calls) <= 32, calls
    ops = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert ops
    assert all("empty" in op for op in ops), ops


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True}])
@pytest.mark.slow_for_gru
def test_a_masked_call_with_gradients_is_at_most_seven_frames_deep(cell, x, done, backend, options):
    layer, stacks = pair(cell, **options)[0].to(device_of(backend)), []
    layer.backend, x, done = backend, x.to(device_of(backend)), done.to(device_of(backend))

    def record(frame, event, argument):
        codes = [each.f_code for each, _ in traceback.walk_stack(frame)] if event == "call" else []
        stacks.append([c.co_name for c in codes if c.co_filename.startswith(fastrnn.__path__[0])])

    for profile in (None, record):  # the first call prepares the route
        sys.setprofile(profile)
        layer(x, done=done)[0].sum().backward()
        sys.setprofile(None)
    assert 0 < len(deepest := max(stacks, key=len)) <= 7, deepest


@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0", "bias_hh_l0"])
def test_a_weight_that_changes_after_a_first_call_is_checked_in_both_passes(cell, x, name):
    layer = pair(cell)[0]
    out, _ = layer(x)
    getattr(layer, name).data = getattr(layer, name).data[:5]
    with pytest.raises(ValueError, match=f"expected {name[:-3]} of shape"):
        layer(x)
    with pytest.raises(ValueError, match=f"expected {name[:-3]} of shape"):
        out.sum().backward()


def test_what_a_hook_makes_of_a_saved_tensor_is_checked(cell, x):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.half() if tensor.dim() == 4 else tensor, lambda tensor: tensor
    ):
        out, _ = pair(cell)[0](x)
    with pytest.raises(ValueError, match=r"a saved tensor in torch\.float32"):
        out.sum().backward()


def test_a_subclass_sees_the_ops(cell, x, done):
    ours, theirs = (layer.requires_grad_(False) for layer in pair(cell))
    hx = state(cell, 1, 3, 6)
    out, _ = ours(TwoTensor(x, -x), hx, done)
    expected = (by_episode(theirs, each, hx, done)[0] for each in (x, -x))
    torch.testing.assert_close((out.a, out.b), tuple(expected))


def test_a_tensor_left_over_from_torch_func(cell, x, done):
    ours, theirs = pair(cell)
    kept = []
    torch.func.grad(lambda x: kept.append(2 * x) or x.sum())(x)
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            found = ours(kept[0], done=done)
        torch.testing.assert_close(found, by_episode(theirs, 2 * x, done=done))


@pytest.mark.device
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_a_gradient_of_zeros_without_memory(cell, x, backend):
    layer = pair(cell, device=device_of(backend))[0]
    layer.backend = backend
    layer(x[:1].to(device_of(backend)))[0].sgn().sum().backward()
    assert not any(weight.grad.any() for weight in layer.parameters())


def test_fake_tensors_reach_no_kernel(cell):
    with FakeTensorMode():
        layer = pair(cell)[0]
        out, _ = layer(torch.empty(5, 3, 4), done=torch.empty(5, 3))
        out.sum().backward()
    assert (out.shape, layer.weight_hh_l0.grad.shape[1]) == ((5, 3, 6), 6)


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}])
def test_a_graph_of_ops_holds_the_kernel(cell, x, done, options):
    ours, theirs = (layer.requires_grad_(False) for layer in pair(cell))

    def run(weights, x, done):
        return torch.func.functional_call(ours, weights, (x, None, done))

    weights = dict(ours.state_dict())
    graph = make_fx(run, **options)(weights, x, done)
    assert "fastrnn.forward" in graph.code
    found = graph(weights, -x, ~done)
    torch.testing.assert_close(found, by_episode(theirs, -x, done=~done))
