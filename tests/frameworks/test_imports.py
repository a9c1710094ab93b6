import importlib
import importlib.metadata
import re
import sys

import pytest

from tests.processes import ROOT, python

ADAPTERS = {"rsl_rl": "rsl_rl", "rl_games": "rl_games", "sb3": "sb3_contrib"}


def import_afresh(adapter, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"fastrnn.{adapter}")]:
        monkeypatch.delitem(sys.modules, name)
    importlib.import_module(f"fastrnn.{adapter}")


@pytest.mark.parametrize(("adapter", "package"), ADAPTERS.items())
def test_a_missing_framework_is_an_error_that_names_the_extra(adapter, package, monkeypatch):
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match="install fastrnn with its") as error:
        import_afresh(adapter, monkeypatch)
    (extra,) = re.findall(r"\[(.+)\] extra", str(error.value))
    assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("version", ["2.2.4", "7.0.0rc1"])
def test_another_rsl_rl_is_an_error_that_names_those_served(version, monkeypatch):
    importlib.import_module("rsl_rl.algorithms")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    with pytest.raises(ImportError, match=rf"from 2\.3 to 6\.x .* found {version}"):
        import_afresh("rsl_rl", monkeypatch)


def test_an_rsl_rl_under_its_older_name_is_an_error_that_says_so(monkeypatch):
    importlib.import_module("rsl_rl.algorithms")
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version(f"no-{name}"))
    with pytest.raises(ImportError, match="not installed as rsl-rl-lib"):
        import_afresh("rsl_rl", monkeypatch)


@pytest.mark.slow  # a new process with every framework; tests/test_layout.py reads the imports
def test_each_module_imports_only_its_own_framework():
    code = f"""if True:
        import sys, fastrnn
        frameworks, expected = {{"skrl", "ray", *{list(ADAPTERS.values())}}}, set()
        for adapter, package in {list(ADAPTERS.items())}:
            assert frameworks & set(sys.modules) == expected
            __import__("fastrnn." + adapter)
            expected.add(package)
        assert frameworks & set(sys.modules) == expected
        """
    python("-c", code)
