"""Installs as users make them, and installs that lack something. Torch is the environment's."""

import runpy
import shutil
import subprocess
import zipfile

import pytest

from tests.processes import ROOT, python

TRAIN = "train", "--timesteps", 8, "--device", "cpu"
SOURCES = "-c", "from fastrnn._kernels.cuda.programs import sources; print(sources())"


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and a wheel built from it, under build isolation."""
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--outdir", folder)
    return {path.suffix: path for path in folder.iterdir()}


def install(source, folder, **environment):
    """Returns what runs Python with this copy, and not with the checkout."""
    site = folder / "site"
    flags = "--no-deps", "--no-cache-dir", "--target", site
    python("-m", "pip", "install", *flags, source, **environment)

    def run(*arguments):
        return python(*arguments, cwd=folder, PYTHONPATH=site)

    assert run("-c", "import fastrnn; print(fastrnn.__file__)").stdout.startswith(str(site))
    return run


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_trains_outside_the_checkout(request, source, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    where = f"git+{ROOT.as_uri()}" if source == "git" else request.getfixturevalue("dist")[".whl"]
    run = install(where, tmp_path)
    assert "backend: cpu" in run("site/bin/fastrnn", *TRAIN, "--out", "run").stdout
    resumed = run("site/bin/fastrnn", "train", "--resume", "run", "--timesteps", 16, *TRAIN[-2:])
    last = resumed.stdout.splitlines()[-1]
    assert last.startswith("return: ")
    assert run("site/bin/fastrnn", "eval", "run", *TRAIN[-2:]).stdout.splitlines()[-1] == last
    run("site/bin/fastrnn", "export", "run", "policy.onnx")
    assert (tmp_path / "policy.onnx").stat().st_size


@pytest.mark.slow
def test_the_wheel_serves_any_python_and_holds_the_cuda_sources(dist, tmp_path):
    assert "-cp310-abi3-" in dist[".whl"].name
    names = zipfile.ZipFile(dist[".whl"]).namelist()
    assert {"fastrnn/py.typed", "fastrnn/_native.abi3.so"} <= set(names)
    assert all(name.startswith("fastrnn") for name in names)
    assert install(dist[".whl"], tmp_path)(*SOURCES).stdout == python(*SOURCES).stdout


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_an_install_from_a_zip_archive_holds_the_cuda_sources_and_times_itself(tmp_path):
    archive = tmp_path / "fastrnn.zip"
    subprocess.check_call(["git", "archive", "--prefix=fastrnn/", "-o", archive, "HEAD"], cwd=ROOT)
    run = install(archive, tmp_path)
    assert run(*SOURCES).stdout == python(*SOURCES).stdout
    assert "fastest" in run("site/bin/fastrnn", "bench", "--shape", "sac,B=2").stdout


@pytest.mark.slow
def test_without_a_compiler_it_installs_trains_and_says_so_once(dist, tmp_path):
    run = install(dist[".gz"], tmp_path, CXX="no-such-compiler")
    # An editable install would lend this copy its extension.
    code = """if True:
        import sys
        sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in each.__module__]
        from fastrnn._cli import main
        sys.exit(main())
        """
    process = run("-Walways", "-c", code, *TRAIN)
    assert process.stdout.splitlines()[-1].startswith("return: ")
    assert process.stderr.count("the C++ extension did not load") == 1


BARE = """
import os, sys, torch
sys.modules.update(triton=None, skrl=None, gymnasium=None)
del os.uname, os.fork, os.register_at_fork  # as on Windows
before = set(sys.modules)
events = set()
sys.addaudithook(lambda event, arguments: events.add(event))
import fastrnn
added = set(sys.modules) - before
assert not events & {"subprocess.Popen", "ctypes.dlopen"}
assert not (torch.cuda.is_initialized() or "fastrnn._native" in added)
assert not [name for name in added if name.startswith(("torch._dynamo", "sympy"))]

layer, x = fastrnn.GRU(4, 6), torch.randn(5, 3, 4)
torch.testing.assert_close(layer(x), torch.nn.GRU.forward(layer, x))
from fastrnn._cli import main
main(["check", *sys.argv[1:]])
"""


@pytest.mark.parametrize(
    "checked", [["--backend", "triton"], pytest.param([], marks=pytest.mark.slow)]
)
def test_import_starts_nothing_and_the_layers_need_only_torch(checked):
    process = python("-Walways", "-c", BARE, *checked)
    assert process.stdout.count("Triton did not load") == 1
    assert "fastrnn" not in process.stderr


STALE = """
import sys, torch, fastrnn
print("imported", file=sys.stderr)
layer, x = fastrnn.GRU(4, 6), torch.randn(5, 3, 4)
torch.testing.assert_close(layer(x), torch.nn.GRU.forward(layer, x))
assert "fastrnn._native" not in sys.modules
"""


def test_a_stale_binary_is_noticed_at_import_and_never_loaded(tmp_path):
    def why_stale():
        return runpy.run_path(str(tmp_path / "fastrnn" / "_extension.py"))["why_stale"]()

    shutil.copytree(ROOT / "fastrnn", tmp_path / "fastrnn")
    assert why_stale() is None  # as installed
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    (tmp_path / "csrc" / "cuda" / "kernels" / "problem.h").write_text("// not in the binary")
    assert why_stale() is None  # as a checkout that has moved
    with open(tmp_path / "csrc" / "cpu" / "problem.h", "a") as source:
        source.write("// changed")
    at_import = python("-c", STALE, cwd=tmp_path).stderr.partition("imported")[0]
    assert f"pip install --no-deps -e {tmp_path}" in at_import
