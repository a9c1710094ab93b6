"""Tests an installed wheel, on any system. Run this file with the Python that has the wheel.

It needs pytest, and for `TestCommands` the wheel's extras skrl and onnx. It uses nothing else of
the checkout, whose `fastrnn` would hide the wheel's.
"""

import copy
import json
import platform
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import fastrnn
from fastrnn import _files, _native
from fastrnn._cli import main
from fastrnn._kernels import cpu
from fastrnn._kernels.cuda import programs

CHECKOUT = Path(__file__).resolve().parents[2]
TRAIN = "train", "--num-envs", 2, "--eval-episodes", 2, "--device", "cpu"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    """Works in a folder whose name has a space, and letters outside Windows' usual code page."""
    (folder := tmp_path / "Łódź 東京").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("FASTRNN_CACHE_DIR", str(folder / "cache"))


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and returns the lines that it printed."""

    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr().out.splitlines()

    return run


def test_the_package_and_its_extension_are_the_wheels():
    assert Path(fastrnn.__file__).parent == Path(_native.__file__).parent != CHECKOUT / "fastrnn"
    assert str(CHECKOUT) not in sys.path


def test_holds_every_cuda_source():
    csrc = CHECKOUT / "csrc"
    paths = [csrc / "cells.h", csrc / "scans.h", *(csrc / "cuda" / "kernels").iterdir()]
    expected = {path.relative_to(csrc).as_posix(): path.read_text("utf-8") for path in paths}
    assert programs.sources() == expected


def test_finds_the_instruction_set_that_torch_finds():
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if platform.machine() in ("aarch64", "arm64"):
        assert cpu.INSTRUCTION_SETS == ("neon",)
    else:
        assert capability.replace("default", "baseline") in cpu.INSTRUCTION_SETS


def test_check_passes_on_every_instruction_set(command):
    report = "\n".join(command("check", "--backend", "cpu"))
    for name in cpu.INSTRUCTION_SETS:
        assert f"ok: route {name} in float32" in report


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
@pytest.mark.parametrize(
    ("rows", "hidden"), [pytest.param(70, 50, id="by rows"), pytest.param(3, 300, id="by units")]
)
def test_threads_share_the_work(cell, rows, hidden):
    ours = getattr(fastrnn, cell)(17, hidden, backend="cpu")
    exact = getattr(torch.nn, cell)(17, hidden, dtype=torch.float64)
    exact.load_state_dict(ours.state_dict())
    x = torch.randn(9, rows, 17)

    def solve(layer, x, threads):
        torch.set_num_threads(threads)
        out = layer(x)[0]
        return [out, *torch.autograd.grad(out.square().mean(), list(layer.parameters()))]

    expected, found = solve(exact, x.double(), 1), solve(ours, x, 3)
    torch.testing.assert_close([each.double() for each in found], expected, rtol=1e-4, atol=1e-6)
    if rows > 3:  # a sum over the threads' rows rounds differently, which shows that they ran
        assert not torch.equal(found[1], solve(copy.deepcopy(ours), x, 1)[1])


def test_an_exception_of_the_extension_reaches_python():
    with pytest.raises(RuntimeError, match="absent-library"):
        _native.cuda_open(b"absent-library", b"")


def test_a_file_is_replaced_once_its_reader_has_closed_it():
    _files.write_whole(path := Path("file"), b"old")
    closing = threading.Timer(0.5, path.open("rb").close)
    closing.start()
    _files.write_whole(path, b"new")
    closing.join()
    assert path.read_bytes() == b"new"


class TestCommands:
    @pytest.mark.parametrize(("agent", "timesteps"), [("ppo", 300), ("sac", 20)])
    def test_trains_resumes_evaluates_and_exports(self, command, agent, timesteps):
        printed = command(*TRAIN, "--agent", agent, "--timesteps", timesteps, "--out", "run")
        assert "device: cpu, backend: cpu" in printed
        resumed = command("train", "--resume", "run", "--timesteps", timesteps + 8, *TRAIN[-2:])
        assert resumed[-1].startswith("return: ")
        assert command("eval", "run", "--episodes", 2, *TRAIN[-2:])[-1] == resumed[-1]
        command("export", "run", "policy.onnx")
        assert Path("policy.onnx").stat().st_size

    def test_trains_on_environments_in_processes(self, command):
        flags = "--env", "CartPole-v1", "--timesteps", 8, "--set", "x-fastrnn.vectorization=async"
        assert command(*TRAIN, *flags)[-1].startswith("return: ")

    @pytest.mark.parametrize(
        "name", ["SIGINT", "SIGBREAK" if sys.platform == "win32" else "SIGHUP"]
    )
    def test_a_signal_saves_the_run(self, command, monkeypatch, name):
        from fastrnn._cli.episodes import EpisodeLog

        number = getattr(signal, name)
        before = signal.signal(number, signal.SIG_DFL)  # a background job ignores it
        monkeypatch.setattr(EpisodeLog, "add", lambda *_: signal.raise_signal(number))
        printed = command(*TRAIN, "--out", "run", status=128 + number)
        signal.signal(number, before)
        assert any(line.startswith("interrupted") for line in printed)
        assert Path("run", "agent.pt").stat().st_size

    def test_another_process_cannot_enter_a_locked_run(self):
        from fastrnn._cli import folder

        second = [sys.executable, "-m", "fastrnn", *map(str, TRAIN), "--out", "run"]
        with folder.locked(Path("run")):
            refused = subprocess.run(second, capture_output=True, text=True)
        assert refused.returncode == 1
        assert "another run is training" in refused.stderr

    def test_bench_saves_its_choice(self, command):
        command("bench", "--shape", "GRU,B=2,T=4,I=8,H=16", "--save")
        assert "GRU,B=2" in str(json.loads(Path("cache", "routes.json").read_bytes()))


if __name__ == "__main__":
    # pytest's default mode would put the checkout on the path, where subprocesses would find it.
    flags = "-q", "--noconftest", "--import-mode=importlib", "-p", "no:cacheprovider"
    sys.exit(pytest.main([__file__, *flags, *sys.argv[1:]]))
