"""A torch that lacks one of the private names that we use."""

import importlib
import operator
import re
from pathlib import Path
from unittest import mock

import pytest

from fastrnn import _torch_private
from tests.oracle import Problem
from tests.processes import ROOT, python

SOURCE = Path(_torch_private.__file__)
PATHS = re.findall(r'^\w.* = _find\(\s*"([\w.]+)"', SOURCE.read_text(), re.M)


def test_no_other_module_names_them():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]\w*|from torch[\w.]* import _\w+")
    files = set(ROOT.glob("fastrnn/**/*.py"))
    found = {path: private.search(path.read_text()) for path in files - {SOURCE}}
    assert found
    assert not {name: match[0] for name, match in found.items() if match}


@pytest.fixture
def without(path):
    real = operator.attrgetter
    with mock.patch("operator.attrgetter", lambda name: real("gone" if name == path else name)):
        importlib.reload(_torch_private)
    yield
    importlib.reload(_torch_private)


@pytest.mark.parametrize("path", PATHS)
def test_without_any_one_the_kernels_still_serve(without):
    Problem("lstm", options={"num_layers": 2}).check("cpu")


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
    python("-c", IMPORT, *PATHS)
