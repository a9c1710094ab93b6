"""A torch that lacks one of the private names that we use."""

import importlib
import operator
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

from fastrnn import _torch_private
from fastrnn._ops import ops
from tests.oracle import Problem, pair
from tests.processes import ROOT, python

SOURCE = Path(_torch_private.__file__)
PATHS = re.findall(r'_find(?:_in_cuda)?\(\s*"([\w.]+)"', SOURCE.read_text())


def test_no_other_module_names_them():
    members = "|".join(re.findall(r'"(_[a-z_]+)"', SOURCE.read_text()))  # such as `_buffers`
    assert "_buffers" in members
    by_path = r"\btorch(\.\w+)*\._[A-Za-z]\w*|from torch[\w.]* import _\w+"
    private = re.compile(rf'{by_path}|(?<!self)(?<!fastrnn)[."]({members})\b')
    files = set(ROOT.glob("fastrnn/**/*.py"))
    found = {path: private.search(path.read_text()) for path in files - {SOURCE}}
    assert found
    assert not {name: match[0] for name, match in found.items() if match}


def test_this_torch_has_them_all():
    assert not _torch_private.MISSING


@pytest.fixture
def without(path):
    real = operator.attrgetter
    with mock.patch(
        "operator.attrgetter", lambda *names: real(*names) if names != (path,) else real("gone")
    ):
        importlib.reload(_torch_private)
    if not _torch_private.MISSING:
        pytest.skip("this torch has another name for it, or does not need it")
    yield
    importlib.reload(_torch_private)


@pytest.mark.parametrize("path", PATHS)
def test_without_any_one_the_kernels_serve_through_the_ops(without):
    with mock.patch.object(ops, "forward", wraps=ops.forward) as forward:
        Problem("lstm", options={"num_layers": 2}).check("cpu")
    assert forward.call_count == 2


@pytest.mark.parametrize("path", ["autograd.forward_ad._current_level", "_C._has_storage"])
def test_without_one_no_derivative_is_lost_in_silence(without):
    ours, theirs = (layer.requires_grad_(False) for layer in pair("gru"))
    x, tangent = torch.randn(2, 5, 3, 4)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        found, expected = (forward_ad.unpack_dual(layer(dual)[0]) for layer in (ours, theirs))
        torch.testing.assert_close(found, expected)
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(lambda x: ours(x)[0].sum())(x)


IMPORT = """
import contextlib, operator, sys, torch
with contextlib.ExitStack() as missing:  # only for the import, since torch uses them too
    for owner, _, name in (path.rpartition(".") for path in sys.argv[1:]):
        with contextlib.suppress(AttributeError):
            owner = operator.attrgetter(owner)(torch) if owner else torch
            missing.callback(setattr, owner, name, getattr(owner, name))
            delattr(owner, name)
    assert not hasattr(torch._C, "_has_storage")
    import fastrnn
x = torch.randn(5, 3, 4, requires_grad=True)
layer = fastrnn.GRU(4, 6, backend="cpu")
outputs = layer(x)[0], torch.nn.GRU.forward(layer, x)[0]
torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in outputs))
"""


def test_without_all_of_them_the_package_imports_and_trains():
    assert "this torch lacks" in python("-c", IMPORT, *PATHS).stderr
