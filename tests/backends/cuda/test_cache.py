import multiprocessing
from pathlib import Path
from unittest import mock

import pytest

from fastrnn._kernels.cuda import cache, programs

PROGRAM = programs.Program("cublas", "gru", "tf32")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTRNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiler():
    return mock.Mock(version="1", **{"compile.return_value": b"machine code"})


def test_is_keyed_by_source_options_and_compiler(compiler, monkeypatch):
    def compilations(arch=86, configuration=PROGRAM):
        for _ in range(2):
            assert programs.build(compiler, arch, configuration) == b"machine code"
        return compiler.compile.call_count

    assert compilations() == 1
    assert compilations(arch=90) == 2
    assert compilations(configuration=PROGRAM._replace(cell="lstm")) == 3
    compiler.version = "2"
    assert compilations() == 4
    monkeypatch.setitem(programs.sources(), "cells.h", "// a header changed")
    assert compilations() == 5


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_corrupt_file_is_replaced(folder, compiler, damage):
    programs.build(compiler, 86, PROGRAM)
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    for _ in range(2):
        assert programs.build(compiler, 86, PROGRAM) == b"machine code"
    assert compiler.compile.call_count == 2


@pytest.mark.parametrize("trouble", ["a file in the way", "read-only", "no home"])
def test_an_unusable_cache_costs_only_time(folder, monkeypatch, trouble):
    if trouble == "a file in the way":
        folder.touch()
    elif trouble == "read-only":  # planted, since root ignores permissions
        monkeypatch.setattr(Path, "write_bytes", mock.Mock(side_effect=PermissionError))
    else:
        monkeypatch.delenv("FASTRNN_CACHE_DIR")
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        monkeypatch.setattr(Path, "home", mock.Mock(side_effect=RuntimeError))
    assert [cache.fetch("key", mock.Mock(return_value=made)) for made in (b"a", b"b")] == [
        b"a",
        b"b",
    ]
    assert not list(folder.glob("*"))


def fill(worker):
    return all(
        cache.fetch(str(n), lambda n=n: bytes([n]) * 500_000) == bytes([n]) * 500_000
        for n in range(30)
    )


@pytest.mark.filterwarnings("ignore:.*fork")
def test_several_processes_fill_it_at_once(folder):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        assert all(pool.map(fill, range(4), chunksize=1))
    assert len(list(folder.iterdir())) == 30
    assert cache.fetch("7", bytes) == bytes([7]) * 500_000
