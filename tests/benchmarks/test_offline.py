"""What `benchmarks.run` needs on a machine that has only torch and NumPy."""

import importlib.metadata
import re
import shutil

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.processes import ROOT, python

ONLY_THESE = """
import importlib.machinery, sys
absent = sys.argv[1].split()

class Hiding(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in absent else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Hiding
"""


def with_requirements(name):
    required = map(Requirement, importlib.metadata.requires(name) or [])
    needed = [
        each.name for each in required if not each.marker or each.marker.evaluate({"extra": ""})
    ]
    return {canonicalize_name(name)}.union(*map(with_requirements, needed))


@pytest.mark.slow
def test_the_listed_wheels_are_enough_for_the_first_call(tmp_path):
    listed = re.findall(r"^[\w-]+", (ROOT / "benchmarks" / "offline.txt").read_text(), re.M)
    present = {*map(canonicalize_name, listed), "numpy", "fastrnn", *with_requirements("torch")}
    absent = [
        module
        for module, owners in importlib.metadata.packages_distributions().items()
        if present.isdisjoint(map(canonicalize_name, owners))
    ]
    jobs = """
import ninja, pytest, xdist, tests.conftest, tests.backends.test_gpu
import benchmarks.run, benchmarks.layers, benchmarks.training.__main__
from benchmarks.frameworks import __main__ as frameworks
from benchmarks.training.sessions import WORKLOADS, Session
import torch
Session(WORKLOADS["ppo"]._replace(rows=2), "fastrnn", torch.device("cpu"), sys.argv[2])
small = {"environments": 4, "steps": 8, "hidden": 8, "mlp": (8,), "epochs": 1}
for name in ("rsl_rl-short", "rl_games", "sb3"):
    workload = frameworks.WORKLOADS[name]
    workload = workload._replace(sizes=workload.sizes._replace(**small))
    frameworks.measure(workload, "cpu", 0, sys.argv[2])
"""
    python("-c", ONLY_THESE + jobs, " ".join(absent), tmp_path)


def test_the_build_fails_without_ninja(tmp_path):
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "fastrnn", tmp_path / "fastrnn", ignore=shutil.ignore_patterns("*.so"))
    build = "import runpy; sys.argv[1:] = 'build_ext', '--inplace'; runpy.run_path('setup.py')"
    failed = python("-c", ONLY_THESE + build, "ninja", cwd=tmp_path, status=1)
    assert "No module named 'ninja'" in failed.stderr.splitlines()[-1]
