"""What the layers add around the backends: torch's surface, masks, and errors."""

import copy
import io
import os

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import fastrnn
from tests.oracle import (
    ALL_CELLS,
    GPU,
    Problem,
    as_hx,
    assert_close,
    build,
    by_episode,
    pair,
    parts,
    state,
)

pytestmark = pytest.mark.parametrize("cell", ALL_CELLS)


@pytest.fixture
def layer(cell):
    return pair(cell)[0]


@pytest.fixture
def x():
    return torch.randn(5, 3, 4)


def test_is_torchs_class_with_torchs_parameters(cell):
    ours, theirs = pair(cell, num_layers=2, bidirectional=True)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("assign", [False, True])
def test_weights_load_both_ways(cell, layer, x, assign):
    theirs = build(nn, cell, 4, 6)
    layer.load_state_dict(theirs.state_dict(), assign=assign)
    layer.flatten_parameters()
    torch.testing.assert_close(layer(x), theirs(x))
    layer.reset_parameters()
    theirs.load_state_dict(layer.state_dict(), assign=assign)
    torch.testing.assert_close(layer(x), theirs(x))


def test_a_transposed_row_and_a_sliced_state(cell):
    ours, theirs = pair(cell, num_layers=2)
    x, done = torch.randn(1, 4, 5).permute(2, 0, 1), torch.tensor([[0, 0, 1, 0, 0]]).T
    hx = as_hx([part[:, 2:3] for part in parts(state(cell, 2, 4, 6))])
    torch.testing.assert_close(ours(x, hx, done), by_episode(theirs, x, hx, done))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_without_a_mask_equals_torch(cell, x, batch_first, batched):
    ours, theirs = pair(cell, num_layers=3, bidirectional=True, batch_first=batch_first)
    rows = [x.shape[1 - batch_first]] if batched else []
    x, hx = x if batched else x[:, 0], state(cell, 6, *rows, 6)
    torch.testing.assert_close(ours(x, hx), theirs(x, hx))
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("shape", [(5,), (5, 1)])
def test_unbatched_input_takes_a_mask_of_steps(cell, x, batch_first, shape):
    ours, _ = pair(cell, batch_first=batch_first)
    done = torch.tensor([0, 1, 0, 0, 0])
    expected, _ = by_episode(pair(cell)[1], x[:, :1], done=done[:, None])
    torch.testing.assert_close(ours(x[:, 0], done=done.view(shape))[0], expected[:, 0])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
@pytest.mark.parametrize("shape", [(5, 3), (5, 3, 1)])
@pytest.mark.parametrize("name", ["done", "reset"])
def test_any_non_zero_is_true(cell, x, dtype, shape, name):
    ours, theirs = pair(cell)
    mask = torch.zeros(5, 3)
    mask[2, 1] = 0.25 if dtype.is_floating_point else 2
    found = ours(x, **{name: mask.to(dtype).view(shape)})
    torch.testing.assert_close(found, by_episode(theirs, x, **{name: mask}))


def test_dropout_falls_between_layers_in_training_only(cell, x):
    ours, theirs = pair(cell, num_layers=2, dropout=1.0)
    done = torch.rand(5, 3) < 0.3
    dropped = ours(x, done=done)
    torch.testing.assert_close(dropped, by_episode(theirs, x, done=done))
    kept = ours.eval()(x, done=done)
    torch.testing.assert_close(kept, by_episode(theirs.eval(), x, done=done))
    assert not torch.allclose(dropped[0], kept[0])


def test_gradients_in_eval(cell):
    problem = Problem(cell, options={"num_layers": 2, "dropout": 0.5})
    found = problem.solve("auto", call=lambda layer, *rest: layer.eval()(*rest))
    expected = problem.solve(None, call=lambda layer, *rest: by_episode(layer.eval(), *rest))
    assert_close(found, expected)


@pytest.mark.device
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)]
)
def test_auto_serves_other_dtypes(cell, dtype, tolerance):
    problem = Problem(cell)
    assert_close(problem.solve("auto", dtype), problem.solve(None, dtype), tolerance)


@pytest.mark.device
def test_projection(cell):
    if cell != "lstm":
        with pytest.raises(ValueError, match="proj_size"):
            build(fastrnn, cell, 4, 6, proj_size=3)
        return
    problem = Problem(cell, options={"proj_size": 3, "num_layers": 2, "bidirectional": True})
    problem.check("auto")
    with pytest.raises(RuntimeError, match="proj_size needs backend='reference'"):
        problem.solve("cpu")


def test_packed_sequence(cell):
    ours, theirs = pair(cell)
    packed = pack_sequence([torch.randn(steps, 4) for steps in (2, 5, 3)], enforce_sorted=False)
    hx = state(cell, 1, 3, 6)
    (found, found_state), (expected, expected_state) = ours(packed, hx), theirs(packed, hx)
    torch.testing.assert_close((found.data, found_state), (expected.data, expected_state))
    with pytest.raises(ValueError, match="PackedSequence"):
        ours(packed, done=torch.zeros(5, 2))
    ours.backend = "cpu"
    with pytest.raises(RuntimeError, match="cannot serve a PackedSequence"):
        ours(packed)


@pytest.mark.device
def test_autocast_gives_float32_gradients(cell, x):
    device = "cuda" if GPU else "cpu"
    grads = []
    for enabled in (False, True):
        layer, encoder = pair(cell)[0].to(device), nn.Conv1d(3, 3, 1).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=enabled):
            out, _ = layer(encoder(x.to(device)), done=x[..., 0].to(device) > 1)
        out.float().sum().backward()
        grads.append({name: weight.grad for name, weight in layer.named_parameters()})
    assert all(grad.dtype == torch.float32 for grad in grads[1].values())
    assert_close(grads[1], grads[0], tolerance=3e-2)


def test_copies_keep_the_backend_and_own_their_weights(cell, x):
    layer = build(fastrnn, cell, 4, 6, backend="cpu")
    expected, file = layer(x), io.BytesIO()
    torch.save(layer, file)
    copies = [copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    nn.init.zeros_(layer.weight_hh_l0)
    for twin in copies:
        assert "backend='cpu'" in repr(twin)
        torch.testing.assert_close(twin(x), expected)


def test_a_pickle_holds_nothing_of_ours_but_the_backend(cell):
    """So those of every release load. Anything more needs a default on the class."""
    ours, theirs = pair(cell)
    assert ours.__getstate__().keys() - theirs.__getstate__().keys() == {"backend"}
    assert type(ours).__module__ == "fastrnn.modules"


def test_meta_device(cell, x):
    layer, _ = pair(cell, device="meta")
    out, _ = layer(x.to("meta"), done=torch.zeros(5, 3, device="meta"))
    assert (out.shape, out.device.type) == ((5, 3, 6), "meta")


def test_the_returned_state_shares_no_memory(cell, layer, x):
    hx = state(cell, 1, 3, 6)
    out, final = layer(x[:1], hx)
    tensors = [out, *parts(final), *parts(hx)]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)
    assert not any(part.detach_().requires_grad for part in parts(final))


@pytest.mark.parametrize("name", ["done", "reset"])
@pytest.mark.parametrize("shape", [(3, 5), (5,), (5, 1), (1, 3), (15,), (5, 3, 2), (6, 3), ()])
def test_a_mask_is_never_broadcast(layer, x, name, shape):
    with pytest.raises(ValueError, match=rf"expected {name} of shape \[5, 3\] or") as error:
        layer(x, **{name: torch.zeros(shape)})
    assert f"found {list(shape)}" in str(error.value)


@pytest.mark.parametrize(
    ("done", "kind", "message"),
    [
        ([[0] * 3] * 5, TypeError, "expected done to be a tensor, found list"),
        (torch.zeros(5, 3, dtype=torch.cfloat), ValueError, "floating, found torch.complex64"),
        (torch.zeros(5, 3, device="meta"), ValueError, "device, cpu, found it on meta"),
    ],
)
def test_wrong_mask(layer, x, done, kind, message):
    with pytest.raises(kind, match=message):
        layer(x, done=done)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.float64}, r"state h in torch.float32, .* found torch.float64"),
        ({"device": "meta"}, "state h on the input's device, cpu, found it on meta"),
    ],
)
def test_wrong_state(cell, layer, x, backend, options, message):
    layer.backend = backend
    with pytest.raises(ValueError, match=message):
        layer(x, state(cell, 1, 3, 6, **options))


def test_the_other_cells_state(cell, layer, x):
    expected, found = ("one tensor", "tuple") if cell != "lstm" else ("a pair", "Tensor")
    with pytest.raises(TypeError, match=f"to be {expected}.*found {found}"):
        layer(x, state("lstm" if cell != "lstm" else "gru", 1, 3, 6))


def test_weights_on_another_device(cell, x):
    with pytest.raises(ValueError, match="on the input's device, cpu, found it on meta"):
        pair(cell, device="meta")[0](x)


@pytest.mark.parametrize(
    ("shape", "dtype", "state_shape"),
    [
        ((5,), torch.float32, None),
        ((5, 3, 7), torch.float32, None),
        ((0, 3, 4), torch.float32, None),
        ((5, 3, 4), torch.float64, None),
        ((5, 3, 4), torch.float32, (1, 2, 6)),
        ((5, 3, 4), torch.float32, (3, 6)),
        ((5, 4), torch.float32, (1, 1, 6)),
    ],
)
def test_what_torch_refuses_gets_torchs_error(cell, shape, dtype, state_shape):
    ours, theirs = pair(cell)
    arguments = torch.zeros(shape, dtype=dtype), state_shape and state(cell, *state_shape)
    with pytest.raises((RuntimeError, ValueError)) as expected:
        theirs(*arguments)
    with pytest.raises(expected.type) as found:
        ours(*arguments)
    assert str(found.value) == str(expected.value)


@pytest.mark.slow
def test_more_saved_elements_than_an_int_counts(cell):
    if cell.startswith("rnn"):
        pytest.skip("saves too little to get there before x and the output fill the memory")
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 20 << 30:
        pytest.skip("takes 13 GiB, so it needs a machine with 20")
    ours, theirs = build(fastrnn, cell, 1, 16), build(nn, cell, 1, 16)
    theirs.load_state_dict(ours.state_dict())
    rows = 2**31 // (8 * 16 * (6 if cell == "lstm" else 5)) + 100
    x, done = torch.randn(8, rows, 1), torch.rand(8, rows) < 0.2
    out, _ = ours(x, done=done)
    assert max(t.numel() for t in out.grad_fn.saved_tensors if t is not None) > 2**31
    found, expected = out[:, -3:], by_episode(theirs, x[:, -3:], done=done[:, -3:])[0]
    torch.testing.assert_close(
        (found, torch.autograd.grad(found.sum(), list(ours.parameters()))),
        (expected, torch.autograd.grad(expected.sum(), list(theirs.parameters()))),
    )
