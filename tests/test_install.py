"""Builds that the development install does not make."""

import pytest

from tests.processes import python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    python("-m", "build", "--sdist", "--outdir", folder)
    return next(folder.iterdir())


def install(sdist, folder, **environment):
    """Under build isolation. `python -m` in `folder` then finds this copy first."""
    flags = "--no-deps", "--no-cache-dir", "--target", folder
    python("-m", "pip", "install", *flags, sdist, **environment)


def test_the_sdist_installs_and_trains_outside_the_checkout(sdist, tmp_path):
    install(sdist, tmp_path)
    assert {"py.typed", "_native.abi3.so"} <= {p.name for p in (tmp_path / "fastrnn").iterdir()}
    code = "from fastrnn._backends.cuda.programs import sources; print(sources())"
    assert python("-c", code, cwd=tmp_path).stdout == python("-c", code).stdout
    flags = "--timesteps", 8, "--device", "cpu"
    assert "backend: cpu" in python("-m", "fastrnn", "train", *flags, cwd=tmp_path).stdout


def test_installs_without_a_compiler(sdist, tmp_path):
    install(sdist, tmp_path, CXX="no-such-compiler")
    assert (tmp_path / "fastrnn" / "modules.py").exists()
    assert not list(tmp_path.rglob("*.so"))
