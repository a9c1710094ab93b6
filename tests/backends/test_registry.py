"""Which backend serves a call, and what happens when one cannot."""

import pytest
import torch

import fastrnn
from fastrnn._backends import registry
from tests.oracle import GPU
from tests.processes import python

CPU = torch.device("cpu")


def test_auto_takes_kernels_where_they_exist():
    assert registry.choose("auto", CPU, torch.float32) == "cpu"
    assert registry.choose("auto", CPU, torch.float64) == "reference"
    assert registry.choose("auto", torch.device("mps"), torch.float32) == "reference"
    if GPU:
        assert registry.choose("auto", torch.device("cuda"), torch.float32) == "triton"


def test_unknown_name():
    with pytest.raises(ValueError, match=r"one of .*'triton'.*, found 'Triton'"):
        fastrnn.GRU(4, 6, backend="Triton")


@pytest.mark.parametrize(
    ("backend", "dtype", "device", "reason"),
    [
        ("cpu", torch.float64, "cpu", "expected torch.float32, found torch.float64"),
        ("cpu", torch.float32, "meta", "expected tensors on the CPU, found them on meta"),
        ("triton", torch.float32, "meta", "expected tensors on a GPU"),
        ("triton", torch.float64, "cuda" if GPU else "cpu", "found torch.float64"),
        ("cuda", torch.float32, "cpu", "no cuda kernels"),
    ],
)
def test_a_named_backend_never_falls_back(backend, dtype, device, reason):
    layer = fastrnn.GRU(4, 6, backend=backend, dtype=dtype, device=device)
    with pytest.raises(RuntimeError, match=f"backend '{backend}' cannot serve .*{reason}"):
        layer(torch.zeros(5, 3, 4, dtype=dtype, device=device))


def test_without_the_extension_auto_says_so_once():
    output = python(
        "-Walways",
        "-c",
        """if True:
        import sys, torch
        sys.modules["fastrnn._native"] = None
        import fastrnn
        layer, x = fastrnn.GRU(4, 6), torch.randn(5, 3, 4)
        for _ in range(2):
            torch.testing.assert_close(layer(x), torch.nn.GRU.forward(layer, x))
        """,
    ).stderr
    assert output.count("the C++ kernels did not load") == 1


def test_import_needs_only_torch():
    code = """if True:
        import sys, torch
        before = set(sys.modules)
        import fastrnn
        print(*{name.split(".")[0] for name in set(sys.modules) - before})
        """
    assert not {"triton", "skrl", "gymnasium", "sympy"} & set(python("-c", code).stdout.split())
