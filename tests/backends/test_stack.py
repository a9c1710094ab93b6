"""A stack of layers in one call, against the oracle."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import BaseTorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.backends import stand_ins
from tests.backends.stand_ins import StandIn, one_warning
from tests.oracle import CELLS, Problem, assert_close, by_episode, device_of, pair, state

THREE = {"num_layers": 3}
each_cell = pytest.mark.parametrize("cell", CELLS)


def nodes(tensor):
    """The names of autograd's nodes below a tensor, but for those of the leaves."""
    found, pending = set(), [tensor.grad_fn]
    while pending:
        found.add(node := pending.pop())
        pending += [each for each, _ in node.next_functions if each]
    return sorted(node.name() for node in found if "Accumulate" not in node.name())


@pytest.mark.device
@each_cell
@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "changes",
    [
        {"reset": 0.2, "strided": True},
        {"steps": 1, "frozen": ("",), "strided": True, "seed": 1, "inputs": 4, "hidden": 8},
        {"options": THREE | {"batch_first": True, "bias": False}, "with_state": False},
        {"used": ("h",), "frozen": ("x", "h0", "weight_ih_l1", "weight_hh_l1", "bias")},
        {"frozen": ("x", "h0", "c0", "weight_ih_l0", "weight_hh_l0", "bias")},
    ],
    ids=str,
)
def test_equals_the_oracle(cell, backend, changes):
    Problem(cell, **{"options": THREE} | changes).check(backend)


@pytest.mark.device
@pytest.mark.parametrize("backend", ["cuda"])
def test_teams_in_a_stack_equal_the_oracle(backend):
    Problem("lstm", 3, 3, 4, 129, {"num_layers": 2}, reset=0.2).check(backend)


@pytest.mark.device
@each_cell
@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_is_one_node_and_torch_only_allocates(cell, backend):
    device = device_of(backend)
    layer = pair(cell, **THREE, device=device)[0]
    layer.backend = backend
    arguments = torch.randn(5, 3, 4, device=device), state(cell, 3, 3, 6, device=device)
    layer(*arguments)
    with torch.profiler.profile() as profile:
        out, _ = layer(*arguments)
    assert nodes(out) == ["FastRnnStackBackward"]
    assert all("empty" in event.name for event in profile.events() if "aten::" in event.name)


@pytest.mark.device
@pytest.mark.parametrize("backend", ["cuda"])
def test_stays_one_node_under_autocast(backend):
    device = device_of(backend)
    ours, theirs = pair("gru", **THREE)
    ours.to(device).backend, x = backend, torch.randn(5, 3, 4)
    with torch.autocast(device, torch.bfloat16):
        out, _ = ours(x.to(device))
    assert nodes(out).count("FastRnnStackBackward") == 1
    assert out.dtype == (torch.bfloat16 if device == "cuda" else torch.float32)
    assert_close({"out": out}, {"out": theirs(x)[0]}, 2**-6)


def penalised(run):
    """Makes the output depend on its own gradient, as a gradient penalty does."""

    def call(layer, x, *rest):
        out, final = run(layer, x, *rest)
        (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        return out + slope.square().sum(-1, keepdim=True), final

    return call


@each_cell
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_gradient_of_a_gradient_reaches_every_layer(cell, batch_first):
    problem = Problem(cell, options=THREE | {"batch_first": batch_first}, reset=0.2)
    expected = problem.solve(None, call=penalised(by_episode))
    assert_close(problem.solve("cpu", call=penalised(nn.Module.__call__)), expected)


@each_cell
@pytest.mark.parametrize("way", ["mode", "batched", "vmap", "checkpoint", "moved"])
def test_other_ways_back(cell, way):
    ours, theirs = pair(cell, **THREE)
    x, hx = torch.randn(5, 3, 4, requires_grad=True), state(cell, 3, 3, 6, requires_grad=True)
    done, grad = torch.rand(5, 3) < 0.3, torch.randn(5, 3, 6)
    leaves = [x, *(hx if cell == "lstm" else [hx])]
    exact = by_episode(theirs, x, hx, done)[0]
    expected = torch.autograd.grad(exact, [*leaves, *theirs.parameters()], grad)
    leaves += ours.parameters()

    def moved(tensor):
        return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    if way == "mode":
        out, _ = ours(x, hx, done)
        with BaseTorchDispatchMode():
            found = torch.autograd.grad(out, leaves, grad)
    elif way == "batched":
        found = torch.autograd.grad(ours(x, hx, done)[0], leaves, grad[None], is_grads_batched=True)
        found = tuple(each[0] for each in found)
    elif way == "vmap":
        out, _ = ours(x, hx, done)
        found = torch.vmap(lambda each: torch.autograd.grad(out, leaves, each))(grad[None])
        found = tuple(each[0] for each in found)
    elif way == "checkpoint":
        out, _ = checkpoint(ours, x, hx, done, use_reentrant=False)
        found = torch.autograd.grad(out, leaves, grad)
    else:
        with torch.autograd.graph.saved_tensors_hooks(moved, lambda tensor: tensor):
            found = torch.autograd.grad(ours(x, hx, done)[0], leaves, grad)
    torch.testing.assert_close(found, expected)


def test_an_upper_weight_that_changes_is_checked_in_both_passes():
    layer, x = pair("gru", **THREE)[0], torch.randn(5, 3, 4)
    out, _ = layer(x)
    layer.weight_hh_l2.data = layer.weight_hh_l2.data[:5]
    for run in (lambda: layer(x), out.sum().backward):
        with pytest.raises(ValueError, match="expected weight_hh of shape"):
            run()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_computed_weight_is_computed_once(backend):
    class Counted(nn.Module):
        calls = 0

        def forward(self, weight):
            self.calls += 1
            return weight

    layer, counted = pair("gru", **THREE)[0], Counted()
    layer.backend = backend
    parametrize.register_parametrization(layer, "weight_hh_l1", counted)
    before = counted.calls
    layer(torch.randn(5, 3, 4))
    assert counted.calls == before + 1


def test_an_upper_layer_whose_launch_fails_takes_the_next_route(monkeypatch):
    def fault(stage, job, filled):
        if stage == "forward" and job.sizes.inputs == 6:
            raise RuntimeError("no launch")

    monkeypatch.setattr("tests.oracle.GPU", False)
    first, second = StandIn("first", fault), StandIn("second")
    with stand_ins.installed(cuda=[first, second]), one_warning("no launch"):
        Problem("gru", options=THREE).check("auto")
    assert [stage for stage, _ in second.passes] == ["forward"] * 2 + ["backward"] * 2
