"""The scans on every backend. With no GPU, Triton is interpreted and CUDA is emulated."""

import importlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

import fastrnn
from fastrnn._bench import meters
from fastrnn._kernels import cpu
from fastrnn._ops import choice
from fastrnn.functional import scan
from tests.oracle import assert_close, device_of
from tests.scans import (
    SCAN_LAYERS,
    differentiated,
    draw_call,
    draw_masks,
    draw_scan,
    layer_both_ways,
    scan_both_ways,
)

pytestmark = pytest.mark.device
KERNELS = ["cpu", "cuda", "triton"]
on_kernels = pytest.mark.parametrize("backend", KERNELS)
on_all = pytest.mark.parametrize("backend", ["reference", *KERNELS])
each_layer = pytest.mark.parametrize("kind", SCAN_LAYERS)
each_scan = pytest.mark.parametrize(
    ("dtype", "fixed"), [(d, f) for d in (torch.float32, torch.complex64) for f in (False, True)]
)


@on_all
@each_scan
@pytest.mark.slow_if_interpreted
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data())
def test_any_scan(backend, dtype, fixed, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    steps, rows, width = (data.draw(st.integers(1, most)) for most in (11, 4, 70))
    rates = [data.draw(st.sampled_from([0.3, None, 1.0])) for _ in range(2)]
    masks = [rate and torch.rand(steps, rows) < rate for rate in rates]
    used = data.draw(st.sampled_from([(0, 1), (0,), (1,)]))
    inputs = draw_scan(steps, rows, width, dtype, fixed)
    assert_close(*scan_both_ways(backend, inputs, masks, used=used))


@on_all
@each_layer
@pytest.mark.parametrize(
    ("sizes", "batch_first", "steps"),
    [((5, 19, 2), True, 9), ((33, 33), False, 4), ((1, 1), True, 1)],
)
def test_layers_equal_their_equations(backend, kind, sizes, batch_first, steps):
    layer = kind(*sizes, batch_first=batch_first, backend=backend, device=device_of(backend))
    assert_close(*layer_both_ways(layer, *draw_call(layer, steps, 3)))


@pytest.mark.parametrize("backend", [pytest.param("reference", marks=pytest.mark.slow), *KERNELS])
@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize(("dtype", "fixed"), [(torch.float32, False), (torch.complex64, True)])
def test_4096_steps(backend, dtype, fixed):
    a, b, h0 = draw_scan(4096, 1, 3, dtype, fixed)
    a = a.sgn() * a.abs() ** 0.01  # remembers for about a thousand steps
    assert_close(*scan_both_ways(backend, [a, b, h0], draw_masks(4096, 1, rate=3e-4)))


@on_all
@each_layer
@pytest.mark.slow_if_interpreted
def test_single_steps_equal_a_training_pass(backend, kind):
    layer = kind(3, 8, 2, backend=backend, device=device_of(backend))
    x, h, masks = draw_call(layer, 5, 3)
    x, h, done, reset = (each.to(device_of(backend)) for each in (x, h, *masks))
    whole, final = layer(x, h, done, reset)
    with torch.no_grad():
        for t in range(5):
            out, h = layer(x[t, None], h, done[t, None], reset[t, None])
            torch.testing.assert_close(out[0], whole[t])
    torch.testing.assert_close(h, final)


@on_all
@pytest.mark.parametrize("kind", [torch.float32, torch.complex64, *SCAN_LAYERS])
@pytest.mark.parametrize("bad", [torch.nan, pytest.param(torch.inf, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy's, in Triton's interpreter
def test_a_nan_stays_in_its_episode(backend, kind, bad):
    device, done = device_of(backend), torch.zeros(7, 2, dtype=torch.bool)
    done[[1, 4], 0] = True
    if kind in SCAN_LAYERS:
        function = kind(4, 4, backend=backend, device=device)
        inputs = list(draw_call(function, 7, 2)[:2])
    else:
        function, inputs = lambda *rest: scan(*rest, backend=backend), draw_scan(7, 2, 4, kind)
    clean = differentiated(function, [x.to(device) for x in inputs], [done])
    inputs[0][3, 0] = bad
    found = differentiated(function, [x.to(device) for x in inputs], [done])
    assert not found["out"][3, 0].isfinite().any()
    for name in found:
        if len(found[name]) == 7:
            found[name].detach()[2:5, 0] = clean[name].detach()[2:5, 0]
        assert torch.equal(found[name], clean[name]), name


@on_all
@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2**-9), (torch.bfloat16, 2**-6)])
def test_16_bits(backend, dtype, tolerance):
    found, expected = scan_both_ways(backend, draw_scan(6, 2, 21, dtype), draw_masks(6, 2))
    assert {result.dtype for result in found.values()} == {dtype}
    assert_close(found, expected, tolerance)
    for kind in SCAN_LAYERS:
        layer = kind(21, 21, backend=backend, device=device_of(backend), dtype=dtype)
        assert_close(*layer_both_ways(layer, *draw_call(layer, 6, 2)), 2 * tolerance)


@on_all
def test_the_state_of_16_bit_inputs_is_float32(backend):
    """In bfloat16, 256 + 1 is 256."""
    ones = torch.ones(12, 1, 1, dtype=torch.bfloat16, device=device_of(backend))
    out, final = scan(ones, ones, 256 * ones[0], backend=backend)
    assert final.dtype == torch.bfloat16
    assert out[-1].item() == final.item() == 268
    _, final = scan(ones[:11], ones[:11], 256 * ones[0].float(), backend=backend)
    assert final.item() == 267


@on_kernels
def test_the_masks_may_be_overwritten_before_backward(backend):
    def then_overwrite(a, b, h0, done, reset):
        done, reset = done.clone(), reset.clone()
        results = scan(a, b, h0, done, reset, backend)
        done.logical_not_(), reset.zero_()
        return results

    inputs, masks = draw_scan(6, 3, 5), draw_masks(6, 3)
    found = differentiated(then_overwrite, [x.to(device_of(backend)) for x in inputs], masks)
    assert_close(found, scan_both_ways("reference", inputs, masks)[1])


@on_kernels
@each_layer
def test_no_rows(backend, kind):
    layer = kind(3, 4, backend=backend, device=device_of(backend))
    out, h = layer(torch.zeros(5, 0, 3, device=device_of(backend)))
    out.sum().backward()
    assert (out.shape, h.shape) == ((5, 0, 4), (1, 0, *layer.state_sizes))
    assert not any(weight.grad.any() for weight in layer.parameters())


@pytest.mark.cpu_code
@pytest.mark.parametrize("route", cpu.INSTRUCTION_SETS)
@pytest.mark.parametrize(("steps", "rows", "width"), [(80, 3, 301), (150, 1, 531)])
def test_each_instruction_set_shares_rows_or_columns_among_threads(route, steps, rows, width):
    backend, masks = f"cpu/{route}", draw_masks(steps, rows, rate=0.05)
    for dtype, fixed in ((torch.float32, True), (torch.complex64, False)):
        assert_close(*scan_both_ways(backend, draw_scan(steps, rows, width, dtype, fixed), masks))
    layer = fastrnn.MinGRU(width, width, batch_first=True, backend=backend)
    assert_close(*layer_both_ways(layer, *draw_call(layer, steps // 3, rows)))


@pytest.mark.cpu_code
@pytest.mark.parametrize("route", cpu.INSTRUCTION_SETS)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(("steps", "rows", "width"), [(101, 3, 53), (3, 201, 37), (2, 1, 256)])
def test_a_whole_mingru_layer_in_chunks_of_steps_or_rows(route, batch_first, steps, rows, width):
    layer = fastrnn.MinGRU(width, width, batch_first=batch_first, backend=f"cpu/{route}")
    x, hx, masks = draw_call(layer, steps, rows, rate=0.03)
    found, expected = layer_both_ways(layer, x, hx, masks)
    assert_close(found, expected)
    with torch.no_grad():
        assert torch.equal(layer(x, hx, *masks)[0], found["out"])


@pytest.mark.parametrize("backend", ["cuda"])
@pytest.mark.parametrize(("steps", "rows", "width"), [(70, 2, 9), (20, 3, 40), (9, 2, 70)])
def test_the_runners_of_a_relay_hand_the_state_on(backend, steps, rows, width):
    """Eight, four and two runners. The first case has a second lap."""
    inputs = draw_scan(steps, rows, width, torch.complex64, fixed=True)
    assert_close(*scan_both_ways(backend, inputs, draw_masks(steps, rows, rate=0.03)))
    layer = fastrnn.MinGRU(
        width, width, batch_first=True, backend=backend, device=device_of(backend)
    )
    assert_close(*layer_both_ways(layer, *draw_call(layer, steps, rows, rate=0.03)))


@pytest.mark.first_use
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_a_kernel_is_checked_before_its_first_use(backend, monkeypatch):
    inputs = [x.to(device_of(backend)).requires_grad_() for x in draw_scan(2, 2, 3)]
    launcher = importlib.import_module(f"fastrnn._kernels.scan.{backend}")._Launcher
    backward = launcher.backward

    def wrong(self, *arguments):
        backward(self, *arguments)
        arguments[-3].mul_(1.01)

    with monkeypatch.context() as patch:
        patch.setattr(launcher, "backward", wrong)
        with pytest.raises(RuntimeError, match=r"differ from the reference by 1\.0e-02"):
            scan(*inputs, backend=backend)
        patch.setitem(choice._PREFERRED, device_of(backend), (backend,))
        with pytest.warns(UserWarning, match=f"passing over its route '{backend}/"):
            assert_close(*scan_both_ways("auto", draw_scan(2, 2, 3), []))
    assert_close(*scan_both_ways(backend, draw_scan(2, 2, 3, fixed=True), []))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", pytest.param("triton", marks=pytest.mark.slow)])
@each_layer
def test_a_graph_under_autocast_replays_with_new_masks(backend, kind):
    layer = kind(3, 8, backend=backend, device="cuda")
    x, hx, (done, other) = tree_map(torch.Tensor.cuda, draw_call(layer, 5, 3, rate=0.4))

    def call():
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            out, h = layer(x, hx, done)
        grads = torch.autograd.grad(out.sum() + h.sum(), list(layer.parameters()))
        return out.detach(), h.detach(), *grads

    replay, results = meters.capture(call)
    done.copy_(other)
    replay()
    assert results[1].dtype == torch.float32
    torch.testing.assert_close(results, call(), rtol=0, atol=0)
