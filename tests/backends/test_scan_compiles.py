"""Every scan compiles for every card, without spills, and is one launch each way."""

import itertools
import json

import pytest
import triton
from packaging.version import Version

from fastrnn._kernels.cuda import nvrtc
from tests.backends.cards import SHARED_KIB
from tests.backends.compile_scans import ON_A_GPU
from tests.processes import python

ARCHS = (*SHARED_KIB, 100)


def cases():
    for backend, arch in itertools.product(("cuda", "triton"), ARCHS):
        yield pytest.param(backend, arch, "float32 float16 bfloat16", marks=pytest.mark.slow)
    yield pytest.param("cuda", 75, "float32 float16", marks=pytest.mark.slow)


@pytest.mark.parametrize(("backend", "arch", "dtypes"), list(cases()))
def test_one_launch_each_way_and_no_spills(backend, arch, dtypes):
    too_old = arch >= 100 and Version(triton.__version__) < Version("3.3")
    if too_old if backend == "triton" else arch not in nvrtc.load().archs:
        pytest.skip(f"this compiler is older than sm_{arch}")
    output = python("-m", "tests.backends.compile_scans", backend, arch, *dtypes.split()).stdout
    launches = [json.loads(line) for line in output.splitlines()]
    # The gradient of a fixed `a` is a sum over rows, which torch makes.
    expected = [
        name
        for kind, _ in itertools.product(ON_A_GPU.values(), dtypes.split())
        for name in ("scan_forward", "scan_backward", *["sum"] * kind.fixed)
    ]
    assert [launch["kernel"] for launch in launches] == expected
    assert not [launch for launch in launches if launch.get("spilled")]
