"""`fastrnn.Recurrent`: a cell of the user's own gets the mask rule, and torch's tools."""

import copy
import pickle
import runpy

import pytest
import torch
from torch import nn

import fastrnn
from tests.cells import OWN_CELLS, LayerNormGRU, each_episode, exact
from tests.oracle import as_hx, assert_close, parts
from tests.processes import ROOT

each_cell = pytest.mark.parametrize("kind", OWN_CELLS)


def arguments(layer, rows=3):
    state = [torch.randn(1, rows, size) for size in layer.state_sizes]
    return torch.randn(6, rows, 4), state, *(torch.rand(2, 6, rows) < 0.25)


def with_gradients(layer, out, final, leaves):
    results = [out, *parts(final)]
    loss = sum(result.sin().sum() for result in results)
    return dict(enumerate([*results, *torch.autograd.grad(loss, [*leaves, *layer.parameters()])]))


@each_cell
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("given", ["", "hx", "hx done", "reset", "hx done reset"])
def test_results_and_gradients_equal_a_loop_over_episodes(kind, batch_first, given):
    layer = kind(4, 7, batch_first)
    x, state, done, reset = arguments(layer, rows=9)
    done, reset = done if "done" in given else None, reset if "reset" in given else None
    leaves = [leaf.requires_grad_() for leaf in (x, *(state if "hx" in given else ()))]

    def laid_out(tensor):
        return tensor.transpose(0, 1) if batch_first and tensor is not None else tensor

    out, final = layer(laid_out(x), as_hx(leaves[1:]), laid_out(done), laid_out(reset))
    assert isinstance(final, torch.Tensor if kind is LayerNormGRU else tuple)
    twin, (wide_x, *wide) = exact(layer), (leaf.double() for leaf in leaves)
    expected = each_episode(twin, wide_x, wide or None, done, reset)
    found = with_gradients(layer, laid_out(out), final, leaves)
    assert_close(found, with_gradients(twin, *expected, leaves))


def test_the_example_runs(capsys):
    runpy.run_path(str(ROOT / "examples" / "layer_norm_gru.py"), run_name="__main__")
    assert "outputs [6, 2, 8], state [1, 2, 8]" in capsys.readouterr().out


@each_cell
def test_unbatched_input(kind):
    layer = kind(4, 7, batch_first=True)
    x, state, done, _ = arguments(layer, rows=1)
    out, final = layer(x[:, 0], as_hx([part[:, 0] for part in state]), done.float())
    expected, states = each_episode(layer, x, state, done)
    torch.testing.assert_close([out, *parts(final)], [each[:, 0] for each in (expected, *states)])


@each_cell
def test_a_nan_stays_in_its_episode(kind):
    layer, x, done = kind(4, 7), torch.randn(4, 2, 4), torch.tensor([0, 1, 0, 0]).expand(2, 4).T
    expected = layer(x[2:])
    x[1] = torch.nan
    out, final = layer(x, done=done)
    torch.testing.assert_close((out[2:], final), expected)


def test_a_stack_of_the_users_own_over_tokens():
    class Stack(fastrnn.Recurrent):
        def __init__(self):
            super().__init__([6, 6])
            self.num_layers, self.embedding = 2, nn.Embedding(9, 6)
            self.cells = nn.ModuleList(nn.GRUCell(6, 6) for _ in range(self.num_layers))

        def step(self, x, state):
            first = self.cells[0](self.embedding(x[:, 0]), state[0])
            second = self.cells[1](first, state[1])
            return second, [first, second]

    layer, theirs, tokens = Stack().double(), nn.GRU(6, 6, 2).double(), torch.randint(9, (5, 3, 1))
    cells = enumerate(layer.cells)
    theirs.load_state_dict({f"{n}_l{i}": w for i, c in cells for n, w in c.state_dict().items()})
    out, final = layer(tokens[2:], layer(tokens[:2])[1])
    expected, h = theirs(layer.embedding(tokens[..., 0]))
    torch.testing.assert_close((out, torch.cat(final)), (expected[2:], h))


def cell(step, sizes=(4,)):
    return type("Mine", (fastrnn.Recurrent,), {"step": staticmethod(step)})(sizes)


def test_a_step_that_writes_to_its_state_leaves_the_callers_alone():
    layer, hx = cell(lambda x, state: (x, [state[0].add_(x)])), torch.zeros(1, 3, 4)
    _, final = layer(torch.ones(5, 3, 4), hx)
    assert (final.unique().item(), hx.any().item()) == (5, False)


@pytest.mark.parametrize("done", [None, torch.zeros(3, 1)])
def test_a_step_that_writes_to_its_state_leaves_earlier_outputs_and_the_input_alone(done):
    x = torch.ones(3, 1, 4)
    out, _ = cell(lambda x, state: (state[0].add_(x), state))(x, done=done)
    assert out[:, 0, 0].tolist() == [1, 2, 3]
    cell(lambda x, state: (state[0].add_(x), [x]))(x, done=done)
    assert (x == 1).all()


@pytest.mark.parametrize(
    "step",
    [
        lambda x, state: x,
        lambda x, state: (x, x),
        lambda x, state: (x, [x, x]),
        lambda x, state: (x, [x[:1]]),
        lambda x, state: (x, [x[None]]),
        lambda x, state: (x[0], [x]),
        lambda x, state: (None, [x]),
        lambda x, state: None,
    ],
)
def test_what_step_returns_is_checked(step):
    with pytest.raises(ValueError, match=r"Mine.step to return .* 3 rows .* \[\[3, 4\]\], as in"):
        cell(step)(torch.zeros(5, 3, 4), done=torch.zeros(5, 3))


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"input": [1.0]}, TypeError, "expected input to be a tensor, found list"),
        ({"input": torch.zeros(4)}, ValueError, "2D or 3D, got 1D"),
        ({"input": torch.zeros(0, 3, 4)}, ValueError, "at least one step"),
        ({"hx": torch.zeros(1, 1, 7)}, ValueError, r"\[\[1, 3, 7\]\], found \[\[1, 1, 7\]\]"),
        ({"hx": torch.zeros(3, 7)}, RuntimeError, "hx should also be 3-D"),
        ({"hx": [torch.zeros(1, 3, 7)]}, TypeError, "one tensor, h, found list"),
        ({"done": torch.zeros(3, 5)}, ValueError, r"done of shape \[5, 3\]"),
    ],
)
def test_wrong_arguments(given, error, message):
    with pytest.raises(error, match=message):
        LayerNormGRU(4, 7)(**{"input": torch.zeros(5, 3, 4)} | given)


@pytest.mark.parametrize("sizes", [8, [], [0], [2.5], "8"])
def test_wrong_state_sizes(sizes):
    with pytest.raises(ValueError, match="state_sizes to list positive widths"):
        fastrnn.Recurrent(sizes)


def test_a_missing_step_is_named():
    with pytest.raises(NotImplementedError, match="must define step"):
        fastrnn.Recurrent([4])(torch.zeros(5, 3, 4))


class Core(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, hx, done, reset):
        return self.layer(x, hx, done, reset)


TOOLS = {
    "copy": lambda model, example: copy.deepcopy(model),
    "pickle": lambda model, example: pickle.loads(pickle.dumps(model)),
    "fx": lambda model, example: torch.fx.symbolic_trace(model),
    "trace": torch.jit.trace,
    "export": lambda model, example: torch.export.export(model, example, strict=False).module(),
    "strict": lambda model, example: torch.export.export(model, example, strict=True).module(),
    "compile": lambda model, example: torch.compile(model, backend="eager", fullgraph=True),
}


@pytest.mark.filterwarnings("ignore")  # torch calls some tools old, and a trace fixes T
@pytest.mark.parametrize("tool", TOOLS)
def test_torchs_tools_keep_the_masks_as_inputs(tool):
    layer = LayerNormGRU(4, 7)
    (x, (h,), *masks), other = arguments(layer), arguments(layer)
    model = TOOLS[tool](Core(layer), (x, h, *masks))
    out, final = model(other[0], *other[1], *other[2:])
    torch.testing.assert_close((out, [final]), each_episode(layer, *other))


@pytest.mark.filterwarnings("ignore")
def test_a_script_is_refused_with_the_ways_that_work():
    with pytest.raises(TypeError, match=r"cannot compile LayerNormGRU.*torch\.jit\.trace"):
        torch.jit.script(Core(LayerNormGRU(4, 7)))
