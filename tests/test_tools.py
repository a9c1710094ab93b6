"""What torch offers around a module works around ours. Exports have a file of their own."""

import concurrent.futures
import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune

from tests.oracle import ALL_CELLS, Problem, assert_close, by_episode, pair

pytestmark = pytest.mark.parametrize("cell", ALL_CELLS)


@pytest.fixture
def x():
    return torch.randn(5, 3, 4)


def gradients(layer, out):
    weights = {name: p for name, p in layer.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(out.square().sum(), list(weights.values()))
    return {"out": out, **dict(zip(weights, grads, strict=True))}


def tie(layer):
    layer.weight_hh_l1 = layer.weight_ih_l1 = layer.weight_hh_l0


def drop_weights(layer):
    """As AWD-LSTM does: a plain tensor takes the parameter's place."""
    layer.raw = layer._parameters.pop("weight_hh_l0")
    layer.register_forward_pre_hook(lambda layer, x: setattr(layer, "weight_hh_l0", layer.raw / 2))


@pytest.mark.filterwarnings("ignore::FutureWarning")  # the older weight_norm
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: parametrizations.weight_norm(layer, "weight_hh_l0"),
        lambda layer: parametrizations.orthogonal(layer, "weight_ih_l0"),
        lambda layer: nn.utils.weight_norm(layer, "weight_ih_l0"),
        lambda layer: prune.l1_unstructured(layer, "weight_hh_l1", 0.5),
        lambda layer: layer.weight_hh_l0.requires_grad_(False),
        tie,
        drop_weights,
    ],
    ids=["weight_norm", "orthogonal", "hook", "pruned", "frozen", "tied", "dropped"],
)
def test_computed_tied_and_frozen_weights_follow_the_optimiser(cell, x, change):
    ours, theirs = pair(cell, num_layers=2)
    for layer in (ours, theirs):
        torch.manual_seed(0)
        change(layer)
    done = torch.rand(5, 3) < 0.3
    for _ in range(2):
        expected = gradients(theirs, by_episode(theirs, x, done=done)[0])
        assert_close(gradients(ours, ours(x, done=done)[0]), expected)
        for layer in (ours, theirs):
            for name, weight in layer.named_parameters():
                weight.grad = expected.get(name)
            torch.optim.SGD(layer.parameters(), lr=0.1).step()


def test_threads_share_a_layer_in_both_passes(cell):
    ours, theirs = pair(cell, num_layers=2)
    inputs = list(zip(torch.randn(16, 5, 3, 4), torch.rand(16, 5, 3) < 0.3, strict=True))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda i: gradients(ours, ours(i[0], done=i[1])[0]), inputs)
    for (x, done), found in zip(inputs, results, strict=True):
        assert_close(found, gradients(theirs, by_episode(theirs, x, done=done)[0]))


def test_functional_call_with_weights_of_another_dtype(cell, x):
    ours, theirs = pair(cell)
    other = copy.deepcopy(theirs).double()
    nn.init.normal_(other.weight_hh_l0)
    found = torch.func.functional_call(ours, other.state_dict(), x.double())
    torch.testing.assert_close(found, other(x.double()))
    torch.testing.assert_close(ours(x), theirs(x))


def test_torch_func_and_forward_mode(cell, x):
    ours, theirs = (layer.requires_grad_(False) for layer in pair(cell))
    done, tangent = torch.rand(5, 3) < 0.3, torch.randn_like(x)

    def loss(x):
        return ours(x, done=done)[0].square().sum()

    def exact(x):
        return by_episode(theirs, x, done=done)[0].square().sum()

    slope = torch.autograd.functional.jacobian(exact, x)
    torch.testing.assert_close(torch.func.grad(loss)(x), slope)
    torch.testing.assert_close(torch.vmap(loss)(x[None]), exact(x)[None])
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(found, (slope * tangent).sum())
    ours.backend = "cpu"
    with pytest.raises(RuntimeError, match="needs backend='reference'"):
        torch.func.grad(loss)(x)


def test_a_batch_of_backward_passes_through_one_forward(cell, x):
    ours, theirs = pair(cell)
    done, incoming = torch.rand(5, 3) < 0.3, torch.randn(2, 5, 3, 6)
    exact = by_episode(theirs, x.requires_grad_(), done=done)[0]
    expected = torch.stack([torch.autograd.grad(exact, x, g, True)[0] for g in incoming])
    out = ours(x, done=done)[0]
    for (found,) in (
        torch.autograd.grad(out, x, incoming, retain_graph=True, is_grads_batched=True),
        torch.vmap(lambda grad: torch.autograd.grad(out, x, grad))(incoming),
    ):
        torch.testing.assert_close(found, expected)
        assert not found.requires_grad


def test_gradients_for_each_sample_with_its_own_mask(cell, x):
    ours, theirs = pair(cell)
    done = torch.rand(5, 3) < 0.3

    def loss(weights, x, done):
        return torch.func.functional_call(ours, weights, (x, None, done))[0].square().sum()

    found = torch.vmap(torch.func.grad(loss), (None, 1, 1))(ours.state_dict(), x, done)
    for row in range(3):
        expected = gradients(theirs, by_episode(theirs, x[:, [row]], done=done[:, [row]])[0])
        del expected["out"]
        assert_close({name: grad[row] for name, grad in found.items()}, expected)


@pytest.mark.parametrize("allow_rnn", [False, True])
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.slow_for_gru
def test_a_compiled_model_keeps_the_kernels(cell, allow_rnn, compiler):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)

    @torch.compile(backend=counter, fullgraph=allow_rnn)
    def model(layer, x, *rest):
        out, state = layer(x.sin(), *rest)
        return out.cos(), state

    def exact(layer, x, *rest):
        out, state = by_episode(layer, x.sin(), *rest)
        return out.cos(), state

    options = {"num_layers": 2, "bidirectional": True}
    for problem in (Problem(cell, options=options), Problem(cell, 7, 2, options=options)):
        with torch._dynamo.config.patch(allow_rnn=allow_rnn), torch.profiler.profile() as profile:
            found = problem.solve("auto", call=model)
        assert_close(found, problem.solve(None, call=exact))
        kernels = "fastrnn::backward" if allow_rnn else "FastRnnBackward"
        assert kernels in {event.name for event in profile.events()}
    assert counter.frame_count <= 4  # for each shape, at most one graph on each side of the layer


@pytest.mark.slow_for_gru
def test_dynamo_compiles_no_helper_of_a_packed_call(cell):
    torch.compiler.reset()
    (ours, theirs), counter = pair(cell), CompileCounterWithBackend("eager")
    packed = nn.utils.rnn.pack_sequence([torch.randn(3, 4), torch.randn(2, 4)])
    found = torch.compile(lambda packed: ours(packed), backend=counter)(packed)
    torch.testing.assert_close(found[0].data, theirs(packed)[0].data)
    assert counter.frame_count == 0
