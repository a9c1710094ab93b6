"""Imports point down, and a framework is imported only by its own adapter."""

import ast

import pytest

from tests.processes import ROOT, python

# From the top. Those on one line do not import each other.
PACKAGE = [
    "__main__",
    "_cli",
    "skrl rsl_rl rl_games sb3 _bench",
    "_rl",
    "__init__",
    "_convert",
    "modules mingru lru",
    "functional",
    "_layers",
    "_ops",
    "_kernels",
    "_extension",
    "_cells _files _native _torch_private _version",
]
SKRL = [
    "__init__",
    "_runner _evaluation",
    "_agents _environments",
    "_models _previous_step",
    "_compat",
]
FRAMEWORKS = {
    "skrl": {"skrl", "_cli"},
    "gymnasium": {"skrl", "_cli"},
    "rsl_rl": {"rsl_rl"},
    "rl_games": {"rl_games"},
    "sb3_contrib": {"sb3"},
    "stable_baselines3": {"sb3"},
}


def imports(folder):
    """Pairs of the part of `folder` that imports, and what it imports."""
    for file in folder.rglob("*.py"):
        part = file.relative_to(folder).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, prefix + alias.name) for alias in node.names)


@pytest.mark.parametrize(("package", "layers"), [("fastrnn", PACKAGE), ("fastrnn.skrl", SKRL)])
def test_imports_point_down(package, layers):
    depth = {part: i for i, line in enumerate(layers) for part in line.split()}
    wrong = set()
    for part, name in imports(ROOT.joinpath(*package.split("."))):
        if f"{name}.".startswith(f"{package}."):
            target = name.removeprefix(package).strip(".").partition(".")[0]
            target = target if target in depth else "__init__"
            if target != part and depth[target] <= depth[part]:
                wrong.add((part, name))
    assert not wrong


def test_only_an_adapter_imports_its_framework():
    found = {(part, name.partition(".")[0]) for part, name in imports(ROOT / "fastrnn")}
    assert not {(part, name) for part, name in found if part not in FRAMEWORKS.get(name, [part])}


def test_rl_imports_with_every_framework_absent():
    code = f"""
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys({list(FRAMEWORKS)}))
import fastrnn._rl as rl
for module in pkgutil.walk_packages(rl.__path__, "fastrnn._rl."):
    print(importlib.import_module(module.name).__name__)
"""
    assert "fastrnn._rl.graphs.watch" in python("-c", code).stdout
