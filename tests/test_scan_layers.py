"""`scan`, `MinGRU` and `LRU` as users call them. `backends/test_scan.py` holds their values."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import fastrnn
from fastrnn._ops import scan as scan_ops
from fastrnn.functional import scan
from tests.oracle import assert_close, relative_error
from tests.scans import (
    SCAN_LAYERS,
    differentiated,
    draw_call,
    draw_masks,
    draw_scan,
    layer_both_ways,
    loop,
    scan_both_ways,
    stack,
    widened,
)

each_layer = pytest.mark.parametrize("kind", SCAN_LAYERS)


class Holder(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, hx, done, reset):
        return self.layer(x, hx, done, reset)


def test_strided_expanded_and_conjugated_arguments():
    a, b, h0 = draw_scan(5, 3, 4, torch.complex64)

    def views(function):
        def call(a, b, h0, done):
            strided = b.permute(2, 1, 0).contiguous().permute(2, 1, 0)
            return function(a[:, :1].expand(5, 3, 4).conj(), strided, h0[:1].expand(3, 4), done)

        return call

    done = [(torch.rand(3, 5) < 0.3).float().T[..., None]]
    expected = differentiated(views(loop), map(widened, (a, b, h0)), [done[0][..., 0]])
    assert_close(differentiated(views(scan), (a, b, h0), done), expected)


def test_a_view_that_torch_negates_lazily():
    x = torch.tensor([[[1 + 2j]]]).conj().imag
    assert scan(x, x, x[0])[0].item() == -2 * -2 - 2


def test_one_tensor_as_both_a_and_b_and_no_initial_state():
    a = draw_scan(5, 2, 3)[0]
    expected = differentiated(lambda a: loop(a, a, a.new_zeros(2, 3)), [widened(a)], [])
    assert_close(differentiated(lambda a: scan(a, a), [a], []), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_64_bits_are_exact(dtype):
    inputs = draw_scan(5, 2, 3, dtype, fixed=True)
    assert_close(*scan_both_ways("auto", inputs, draw_masks(5, 2)), 1e-14)


@pytest.mark.parametrize("fixed", [False, True])
def test_a_in_float32_is_not_rounded_to_the_16_bits_of_b(fixed):
    a = torch.full((1,) if fixed else (200, 1, 1), 0.999)  # 1 in bfloat16
    out, final = scan(a, torch.zeros(200, 1, 1, dtype=torch.bfloat16), torch.ones(1, 1))
    assert (out.dtype, final.dtype) == (torch.bfloat16, torch.float32)
    assert final.item() == pytest.approx(0.999**200, rel=1e-4)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"a": 0.9}, TypeError, "a to be a tensor"),
        ({"a": torch.ones(2, 3)}, ValueError, r"a of shape \[5, 2, 3\] or \[3\], found \[2, 3\]"),
        ({"a": torch.ones(3) + 0j}, ValueError, "a in torch.float32, to go with b"),
        ({"a": torch.ones(3, device="meta")}, ValueError, "a on the device of b"),
        ({"b": torch.ones(5, 3)}, ValueError, r"b of shape \[T, B, H\]"),
        ({"b": torch.ones(0, 2, 3)}, ValueError, "at least 1"),
        ({"b": torch.ones(5, 2, 3).long()}, ValueError, "floating or complex"),
        ({"h0": torch.ones(1, 2, 3)}, ValueError, r"h0 of shape \[2, 3\]"),
        ({"h0": torch.ones(2, 3).double()}, ValueError, "h0 in torch.float32"),
        ({"done": torch.ones(2, 5)}, ValueError, r"done of shape \[5, 2\]"),
        ({"backend": "gpu"}, ValueError, "backend to be one of"),
        ({"a": torch.ones(3).double(), "b": torch.ones(5, 2, 3).double(), "backend": "cpu"},
         RuntimeError, "cannot serve"),
    ],
)  # fmt: skip
def test_a_wrong_argument_of_scan_is_named(change, error, words):
    with pytest.raises(error, match=words):
        scan(**{"a": torch.ones(3), "b": torch.ones(5, 2, 3)} | change)


@each_layer
def test_a_wrong_argument_of_a_layer_is_named(kind):
    layer, x = kind(3, 4), torch.ones(5, 2, 3)
    hx = layer(x)[1]
    for call, error, words in [
        (lambda: kind(3, 0), ValueError, "hidden_size of at least 1"),
        (lambda: kind(3.0, 4), TypeError, "input_size to be an integer"),
        (lambda: kind(3, 4, True), TypeError, "num_layers to be an integer"),
        (lambda: kind(3, 4, dtype=torch.complex64), TypeError, "dtype to be real"),
        (lambda: layer(x[..., :2]), ValueError, "3 features, found 2"),
        (lambda: layer(x.double()), ValueError, "input in torch.float32"),
        (lambda: layer(x, hx[0, None, :1]), ValueError, "hx of shapes"),
        (lambda: layer(x, hx.double()), ValueError, "state in torch.float32"),
        (lambda: torch.jit.script(layer), TypeError, "use torch.jit.trace"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_the_initial_values():
    lru, mingru = fastrnn.LRU(512, 512), fastrnn.MinGRU(64, 64)
    radius, phase = (-lru.nu_l0.exp()).exp(), lru.theta_l0.exp()
    assert 0.97 <= radius.min() < 0.971 < 0.994 < radius.max() <= 0.995
    assert 0 < phase.min() < 0.1 < 3 < phase.max() <= torch.pi
    torch.testing.assert_close(lru.log_gamma_l0.exp(), (1 - radius**2).sqrt())
    assert [name for name, _ in mingru.named_parameters()] == ["weight_l0"]
    assert 0.124 < mingru.weight_l0.abs().max() <= 1 / 8


def test_a_deep_lru_keeps_the_scale_of_its_input_and_its_gradient():
    x = torch.randn(50, 4, 32, requires_grad=True)
    out, _ = fastrnn.LRU(32, 32, num_layers=8)(x)
    out.backward(torch.randn_like(out))
    assert 0.1 < out.std() < 10
    assert 0.1 < x.grad.std() < 10


@each_layer
def test_an_unbatched_call_whose_results_are_changed_in_place(kind):
    layer, x, done = kind(3, 4, 2), torch.randn(5, 3), torch.arange(5) == 2
    out, h = layer(x, done=done)
    expected = stack(
        copy.deepcopy(layer).double(), x[:, None].double(), 0 * h[:, None], done[:, None]
    )
    assert relative_error(out, expected[0][:, 0]) + relative_error(h, expected[1][:, 0]) < 1e-5
    (out.relu_().sum() + h.mul_(2).sum()).backward()


@each_layer
@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("inputs", [5, 16])
def test_autocast_keeps_a_float32_state(kind, steps, inputs):
    layer = kind(inputs, 16, 2)

    def in_autocast(*arguments):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(*arguments)

    found, expected = layer_both_ways(layer, *draw_call(layer, steps, 8), call=in_autocast)
    assert found["final"].dtype == torch.float32
    assert_close(found, expected, 2**-4)


@each_layer
def test_a_gradient_penalty(kind):
    layer = kind(3, 4, 2, batch_first=True)
    x, hx, masks = draw_call(layer, 5, 2)

    def penalised(function):
        def call(x, hx, *masks):
            out, final = function(x, hx, *masks)
            return torch.autograd.grad((out**2).sum() + final.sum(), (x, hx), create_graph=True)

        return call

    exact = copy.deepcopy(layer).double()
    oracle = penalised(lambda *rest: stack(exact, *rest))
    expected = differentiated(oracle, [widened(x), widened(hx)], masks, exact.parameters())
    assert_close(differentiated(penalised(layer), [x, hx], masks, layer.parameters()), expected)


@each_layer
def test_torch_func_and_a_vectorised_jacobian(kind):
    layer, x, done = kind(2, 3), torch.randn(4, 1, 2), torch.arange(4)[:, None] == 1

    def function(x):
        return layer(x, done=done)[0]

    jacobian = torch.autograd.functional.jacobian
    expected = jacobian(function, x)
    torch.testing.assert_close(jacobian(function, x, vectorize=True), expected)
    torch.testing.assert_close(torch.func.jacfwd(function)(x), expected)


@each_layer
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiles_whole_and_once_for_any_sizes(kind, compiler, monkeypatch):
    torch.compiler.reset()
    layer = kind(3, 4, batch_first=True)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    monkeypatch.setattr(scan_ops.reference, "unroll", None)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for steps, rows in ((6, 5), (9, 7)):
            assert_close(*layer_both_ways(layer, *draw_call(layer, steps, rows), call=compiled))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_scan_compiles_whole(dtype):
    torch.compiler.reset()
    compiled = torch.compile(scan, fullgraph=True, backend="aot_eager")
    inputs, masks = draw_scan(5, 2, 3, dtype), draw_masks(5, 2)
    expected = differentiated(loop, map(widened, inputs), masks)
    assert_close(differentiated(compiled, inputs, masks), expected)


@each_layer
@pytest.mark.parametrize("tool", ["export", "trace", "fx"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_an_export_holds_real_numbers_and_reads_the_masks(kind, tool):
    model = Holder(kind(3, 4, 2))
    example, other = (
        (x, hx, *masks) for x, hx, masks in (draw_call(model.layer, 3, 2, 0.4) for _ in "ab")
    )
    if tool == "export":
        made = torch.export.export(model, example).module()
        assert not any(word in made.code for word in ("fastrnn", "complex"))
    else:
        made = (
            torch.jit.trace(model, example) if tool == "trace" else torch.fx.symbolic_trace(model)
        )
    torch.testing.assert_close(made(*other), model(*other))


@each_layer
def test_pickles_copies_and_state_dicts(kind):
    layer, x = kind(3, 4, 2, backend="cpu"), torch.randn(5, 2, 3)
    loaded = kind(3, 4, 2, device="meta").to_empty(device="cpu")
    torch.save(layer.state_dict(), file := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for twin in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(twin(x), layer(x))
    assert repr(layer) == f"{kind.__name__}(3, 4, num_layers=2, backend='cpu')"


def test_a_computed_weight():
    layer = nn.utils.parametrizations.weight_norm(fastrnn.MinGRU(4, 4), "weight_l0")
    plain, x = fastrnn.MinGRU(4, 4), torch.randn(3, 2, 4)
    with torch.no_grad():
        layer.parametrizations.weight_l0.original0.mul_(2)
        plain.weight_l0.copy_(layer.weight_l0)
    torch.testing.assert_close(layer(x), plain(x))
