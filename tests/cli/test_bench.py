import json

import pytest
import torch

import fastrnn
from fastrnn._bench import meters, timing
from fastrnn._bench.arms import BASELINES
from fastrnn._cli import bench, main
from fastrnn._kernels import cpu
from fastrnn._ops import choice, preferences

SHAPE = "GRU,B=3,T=4,I=2,H=5,done=0.5"
ROUTES = [f"cpu/{name}" for name in cpu.INSTRUCTION_SETS]
several_routes = pytest.mark.skipif(len(ROUTES) < 2, reason="this processor has one route")


@pytest.fixture(autouse=True)
def _brief_and_on_the_cpu(monkeypatch, saved_routes):
    monkeypatch.setattr(bench, "_SECONDS", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def launched(monkeypatch):
    """The route of each forward launch. By the clock, the last route is the fastest."""
    routes, forward = [], cpu._native.cpu_forward

    def spy(instruction_set, *rest):
        routes.append(ROUTES[instruction_set])
        forward(instruction_set, *rest)

    def wall_seconds(function, device):
        routes.clear()
        function()
        return 1e-3 if ROUTES[-1] in routes else 2e-3

    monkeypatch.setattr(cpu._native, "cpu_forward", spy)
    monkeypatch.setattr(meters, "wall_seconds", wall_seconds)
    return routes


def test_times_every_route_beside_the_baselines(tmp_path, capsys, saved_routes):
    file = tmp_path / "out.json"
    assert main(["bench", "--shape", SHAPE, "--shape", "step,B=2,H=8", "--json", str(file)]) == 0
    first, second = json.loads(file.read_text())["shapes"]
    assert (first["rows"], first["backward"], second["backward"]) == (3, True, False)
    assert list(first["arms"]) == [*ROUTES, *BASELINES]
    assert all(row["error"] < 1e-5 and row["calls"] for row in first["arms"].values())
    ratio = first["arms"]["plain"]["median_ms"] / first["arms"][ROUTES[0]]["median_ms"]
    line = next(line for line in capsys.readouterr().out.splitlines() if ROUTES[0] in line)
    assert (line.split()[2], "auto" in line) == (f"{ratio:.2f}x", True)
    assert not saved_routes.exists()


@pytest.mark.parametrize(("word", "cell"), [("RNN", "rnn_tanh"), ("rnn_relu", "rnn_relu")])
def test_times_and_saves_an_elman_cell(word, cell, capsys):
    assert main(["bench", "--shape", f"{word},B=3,T=4,I=2,H=5,done=0.5", "--save"]) == 0
    assert "FAILED" not in capsys.readouterr().out
    saved = preferences.load(torch.device("cpu"))
    assert list(saved) == [f"{cell.upper()},B=3,T=4,I=2,H=5,float32"]


@pytest.mark.parametrize(
    ("word", "key"), [("MinGRU", "MINGRU_LAYER,B=3,T=4,I=5,H=5"), ("lru", "H=10")]
)
def test_times_and_saves_a_scan_layer(word, key, tmp_path):
    shape, file = f"{word},B=3,T=4,I=2,H=5,layers=2,done=0.5", tmp_path / "out.json"
    assert main(["bench", "--shape", shape, "--json", str(file), "--save"]) == 0
    (found,) = json.loads(file.read_text())["shapes"]
    assert list(found["arms"]) == [*ROUTES, "plain", "step_loop"]
    assert all(row["error"] < 1e-5 and row["calls"] for row in found["arms"].values())
    (saved,) = preferences.load(torch.device("cpu"))
    assert key in saved


@several_routes
def test_auto_takes_the_saved_route_in_every_layer_of_that_shape_alone(launched):
    layer = fastrnn.GRU(2, 5, num_layers=2)

    def routes(rows):
        launched.clear()
        layer(torch.randn(4, rows, 2))
        return launched

    assert routes(3) == [ROUTES[0]] * 2
    assert main(["bench", "--shape", f"{SHAPE},layers=2", "--save"]) == 0
    assert routes(3) == [ROUTES[-1]] * 2
    assert routes(4) == [ROUTES[0]] * 2
    with torch.no_grad():
        assert routes(3) == [ROUTES[0]] * 2


@several_routes
def test_a_wrong_route_is_reported_and_not_saved(launched, monkeypatch, capsys):
    forward = cpu._CpuLauncher.forward

    def wrong(self, call, results, saved):
        forward(self, call, results, saved)
        results.out.add_(0.01 * (launched[-1] == ROUTES[-1]))

    monkeypatch.setattr(cpu._CpuLauncher, "forward", wrong)
    assert main(["bench", "--shape", SHAPE, "--save"]) == 1
    assert "FAILED: ValueError: it differs from the reference" in capsys.readouterr().out
    assert [*preferences.load(torch.device("cpu")).values()] == [ROUTES[0]]


def test_a_shape_that_does_not_fit_leaves_the_others(monkeypatch, capsys):
    case = bench.Case

    def limited(workload, *rest):
        if workload.rows > 3:
            raise RuntimeError("can't allocate memory")
        return case(workload, *rest)

    monkeypatch.setattr(bench, "Case", limited)
    assert main(["bench", "--shape", "sac", "--shape", SHAPE]) == 1
    _, large, small, _ = capsys.readouterr().out.split("\n\n")
    assert ("can't allocate" in large, "fastest" in small) == (True, True)


def test_without_kernels_it_times_what_auto_takes_and_saves_nothing(
    monkeypatch, capsys, saved_routes
):
    monkeypatch.setattr(choice, "load", lambda name: "the extension did not load")
    choice.forget()
    with pytest.warns(UserWarning, match="did not load"):
        assert main(["bench", "--shape", SHAPE, "--save"]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("  auto ", "Nothing was saved"))
    assert not saved_routes.exists()


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--shape", "LSTM,B=4"], "LSTM,B=64,T=16,I=32,H=128"),
        (["--shape", "sac,H=0"], "of 1 or more"),
        (["--shape", ""], "a cell, as GRU, LRU, LSTM, MINGRU"),
        (["--shape", "sac,B=99999999999"], "split the batch"),
        (["--json", "absent/out.json"], "a folder that exists"),
        (["--json", "."], "Name a file"),
        (["--save", "--json", "out.json"], "Set FASTRNN_CACHE_DIR"),
    ],
)
def test_a_mistake_gets_one_line_before_any_timing(flags, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(timing, "compare")
    (tmp_path / "file").touch()
    monkeypatch.setenv("FASTRNN_CACHE_DIR", "file")
    with pytest.raises(SystemExit, match=advice) as error:
        main(["bench", "--shape", SHAPE, *flags])
    assert "\n" not in error.value.code
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
