"""Scripts, traces and exports of a model that holds our layer. They run without fastrnn."""

import pytest
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastrnn
from tests.oracle import ALL_CELLS, Problem, as_hx, assert_close, by_episode, pair, parts, state
from tests.processes import python
from tests.test_functional import function_of

pytestmark = [
    pytest.mark.parametrize("cell", ALL_CELLS),
    pytest.mark.filterwarnings("ignore"),  # torch calls some tools old, and a trace fixes T
]

OPTIONS = [
    {},
    {"num_layers": 2, "batch_first": True, "bias": False},
    {"num_layers": 2, "bidirectional": True},
]


class Masked(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, done: Tensor, reset: Tensor):
        return self.layer(x, done=done, reset=reset)


class Packing(Masked):
    def forward(self, x: Tensor, lengths: Tensor):
        out, final = self.layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(out)[0], final


class WithPair(Masked):
    def forward(
        self, x: Tensor, hx: tuple[Tensor, Tensor] | None, done: Tensor | None, reset: Tensor | None
    ):
        return self.layer(x, hx, done, reset)


class WithOne(Masked):
    def forward(self, x: Tensor, hx: Tensor | None, done: Tensor | None, reset: Tensor | None):
        return self.layer(x, hx, done, reset)


def scripted(layer, x, hx, done=None, reset=None):
    """Inside a model, as with torch's layer: the caller picks one of two `forward`s."""
    model = WithPair(layer) if layer.mode == "LSTM" else WithOne(layer)
    return torch.jit.script(model)(x, hx, done, reset)


def flat(results):
    return [results[0], *parts(results[1])]


@pytest.mark.parametrize("options", [*OPTIONS, {"proj_size": 3, "bidirectional": True}])
@pytest.mark.slow_for_gru
def test_a_script_takes_any_length_and_mask_and_has_gradients(cell, options):
    if cell != "lstm" and "proj_size" in options:
        options = {"num_layers": 2, "dropout": 1.0, "bidirectional": True}

    for changes in ({"reset": 0.3}, {"steps": 1, "done": 1.0}, {"done": None, "with_state": False}):
        problem = Problem(cell, options=options, **changes)
        assert_close(problem.solve("auto", call=scripted), problem.solve(None))


def test_a_script_takes_unbatched_masked_and_packed_input(cell):
    ours, theirs = pair(cell, num_layers=2)
    x, lengths, hx = torch.randn(5, 3, 4), torch.tensor([2, 5, 3]), state(cell, 2, 6)
    torch.testing.assert_close(scripted(ours, x[:, 0], hx), theirs(x[:, 0], hx))
    done = torch.rand(5, 3) < 0.3
    torch.testing.assert_close(scripted(ours, x, None, done), by_episode(theirs, x, None, done))
    found = torch.jit.script(Packing(ours))(x, lengths)
    torch.testing.assert_close(found, Packing(theirs)(x, lengths))


@pytest.mark.slow_for_gru
def test_a_script_checks_its_input_and_leaves_the_model_alone(cell):
    layer = pair(cell)[0]
    model, x, mask = Masked(layer), torch.randn(5, 3, 4), torch.zeros(5, 3)
    with pytest.raises(torch.jit.Error, match=r"done of shape \[5, 3\] or .*found \[3, 5\]"):
        torch.jit.script(model)(x, mask.T, mask)
    assert model.layer is layer
    layer.backend = "cpu"
    with pytest.raises(torch.jit.Error, match="'cpu' cannot serve a scripted module"):
        torch.jit.script(model)(x, mask, mask)


def save_onnx(model, arguments, path, **options):
    torch.onnx.export(model, arguments, path, **options)


def save_export(model, arguments, path, **options):
    torch.export.save(torch.export.export(model, arguments, **options), path)


SAVE = {
    "script.pt": lambda model, arguments, path: torch.jit.script(model).save(path),
    "trace.pt": lambda model, arguments, path: torch.jit.trace(model, arguments).save(path),
    "strict.pt2": lambda *all: save_export(*all, strict=True),
    "lenient.pt2": lambda *all: save_export(*all, strict=False),
    "traced.onnx": lambda *all: save_onnx(*all, dynamo=False),
    "dynamo.onnx": lambda *all: save_onnx(*all, dynamo=True),
}

REPLAY = """
import sys
sys.modules["fastrnn"] = None
import onnxruntime, torch
for name, (arguments, expected) in torch.load("cases", weights_only=True).items():
    if name.endswith(".onnx"):
        session = onnxruntime.InferenceSession(name)
        feed = {i.name: a.numpy() for i, a in zip(session.get_inputs(), arguments, strict=True)}
        found = [torch.from_numpy(array) for array in session.run(None, feed)]
    else:
        model = torch.export.load(name).module() if name.endswith("2") else torch.jit.load(name)
        found = torch.utils._pytree.tree_leaves(model(*arguments))
    torch.testing.assert_close(found, expected, msg=lambda text: f"{name}: {text}")
    print(name)
"""


def replay(cases, folder):
    torch.save(cases, folder / "cases")
    assert python("-c", REPLAY, cwd=folder).stdout.split() == list(cases)


@pytest.mark.parametrize(
    "options", [OPTIONS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in OPTIONS[1:])]
)
@pytest.mark.slow_for_gru
def test_every_format_runs_without_fastrnn_on_other_masks_or_shapes(cell, options, tmp_path):
    ours, theirs = pair(cell, **options)
    x, cases = torch.randn(3, 3, 4), {}
    for name, save in SAVE.items():
        no_masks = torch.zeros(3, 3, dtype=torch.bool), torch.zeros(3, 3, 1)
        save(Masked(ours).eval(), (x, *no_masks), str(tmp_path / name))
        masks = torch.rand(3, 3) < 0.4, 2 * torch.rand(3, 3, 1).round()
        cases[name] = (-x, *masks), flat(by_episode(theirs, -x, None, *masks))
    replay(cases | of_any_shape_without_a_mask(cell, tmp_path), tmp_path)


def of_any_shape_without_a_mask(cell, folder):
    """Two further files, which take another T and B, as those of torch's layer do."""
    ours, theirs = (layer.eval() for layer in pair(cell, num_layers=2, dropout=0.5))
    example, x = (torch.randn(5, 1, 4),), torch.randn(7, 2, 4)
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "steps", 1: "rows"}}, "dynamo": False}
    save_onnx(ours, example, str(folder / "any_shape.onnx"), **axes)
    torch.jit.trace(ours, example).save(folder / "any_shape.pt")
    return dict.fromkeys(("any_shape.onnx", "any_shape.pt"), ((x,), flat(theirs(x))))


def test_without_a_mask_a_trace_gives_no_warning_of_ours(cell, recwarn):
    torch.jit.trace(pair(cell)[0], (torch.randn(5, 3, 4), state(cell, 1, 3, 6)))
    assert not [w for w in recwarn if w.filename.startswith(fastrnn.__path__[0])]


@pytest.mark.slow
def test_without_a_mask_the_newer_onnx_exporter_works_too(cell, tmp_path, request):
    if cell == "lstm" and torch.__version__ < "2.6":
        reason = "this exporter writes an invalid Squeeze for torch's own LSTM too"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    ours, theirs = (layer.eval() for layer in pair(cell, batch_first=True, bidirectional=True))
    x = torch.randn(3, 5, 4)
    save_onnx(ours, (x,), str(tmp_path / "dynamo.onnx"), dynamo=True)
    replay({"dynamo.onnx": ((-x,), flat(theirs(-x)))}, tmp_path)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.slow_for_gru
def test_an_export_takes_any_number_of_rows(cell, masked):
    ours, theirs = pair(cell)

    def arguments(rows):
        return (
            torch.randn(2, rows, 4),
            state(cell, 1, rows, 6),
            *[torch.rand(2, rows) < 0.5][:masked],
        )

    free = {1: torch.export.Dim("rows", min=2)}
    shapes = free, as_hx([free] * (1 + (cell == "lstm"))), *[free][:masked]
    exported = torch.export.export(ours, arguments(3), dynamic_shapes=shapes).module()
    other = arguments(40)
    torch.testing.assert_close(exported(*other), by_episode(theirs, *other))


@pytest.mark.slow_for_gru
def test_torch_export_fixes_the_steps_as_it_does_for_torchs_layer(cell):
    """So the docs send those who need any T to a script, a trace or the tracing ONNX exporter."""
    free = ({0: torch.export.Dim("steps", min=2)},)
    for layer in pair(cell):
        with pytest.raises(Exception, match=r"Constraints violated \(steps\)"):
            torch.export.export(layer, (torch.randn(3, 2, 4),), dynamic_shapes=free)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow_for_gru
def test_the_functions_export_too(cell, strict):
    class Functional(Masked):
        def forward(self, x, done):
            return function_of(cell)(x, None, *self.layer.parameters(), done=done)[0]

    layer, x = pair(cell)[1], torch.randn(3, 2, 4)
    for done in (None, torch.rand(3, 2) < 0.5):
        exported = torch.export.export(Functional(layer), (x, done), strict=strict)
        assert not any("fastrnn" in str(node.target) for node in exported.graph.nodes)
        expected = by_episode(layer, x, None, done)[0]
        torch.testing.assert_close(exported.module()(x, done), expected)


def test_torch_fx_keeps_the_layer_whole(cell):
    ours, theirs = pair(cell)
    traced = torch.fx.symbolic_trace(Masked(ours))
    assert [node.op for node in traced.graph.nodes][3:] == ["call_module", "output"]
    x, *masks = torch.randn(5, 3, 4), torch.rand(5, 3) < 0.3, torch.rand(5, 3) < 0.3
    torch.testing.assert_close(traced(x, *masks), by_episode(theirs, x, None, *masks))
