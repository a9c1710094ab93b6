import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import layers, saved, workloads
from benchmarks.arms import arms
from fastrnn._bench import meters, timing
from fastrnn._bench.arms import BASELINES, Arm, plain
from fastrnn._bench.calls import ArmCall, Case
from fastrnn._bench.workloads import SIZES, Workload, named

SMALL = "GRU,B=3,T=4,I=2,H=5,done=0.5"


def measure(folder, part, *arm_names):
    path = folder / "rows.jsonl"
    flags = f"--device cpu --precision float32 --threads 1 --seconds 0 --out {path}".split()
    status = layers.main([part, "--workloads", SMALL, *flags, "--arms", *arm_names])
    return status, saved.read_rows(path)


def test_names():
    assert named("lstm, B=2, T=3, I=4, H=5") == Workload("LSTM", 2, 3, 4, 5)
    assert named("sac,LSTM,layers=2,done=0.5,forward") == Workload(
        "LSTM", 64, 16, 32, 128, layers=2, backward=False, done=0.5
    )


def test_operations_are_those_that_torch_counts():
    with FlopCounterMode(display=False) as counter:
        torch.nn.GRU(2, 5, num_layers=2)(torch.zeros(4, 3, 2))
    assert named(f"{SMALL},layers=2,forward").operations == counter.get_total_flops()


def test_scaling_varies_one_thing_at_a_time(tmp_path):
    status, found = measure(tmp_path, "scaling", "fastrnn")
    names = [row["workload"] for row in found["scaling"]]
    shapes = [(w.rows, w.steps, w.done) for w in map(named, names)]
    assert (status, shapes) == (0, [(3, 4, 0), (3, 4, 0.5), (30, 4, 0), (3, 40, 0)])


def test_a_wrong_arm_is_not_timed_and_the_others_are(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "SWEEPS", {"H": (3,)})
    monkeypatch.setitem(BASELINES, "split_and_pad", Arm(plain))
    status, found = measure(tmp_path, "sweeps", "split_and_pad", "segment_loop")
    assert (status, [row["arm"] for row in found["sweeps"]]) == (1, ["segment_loop"])
    assert "differs from the reference" in found["failures"][0]["failure"]


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_gradient_of_ours_is_blamed_and_no_baseline_is(tmp_path, monkeypatch, factor):
    def wrong(layer, done):
        layer.weight_hh_l0.register_hook(lambda grad: factor * grad)
        return arms("cpu")["fastrnn"].prepare(layer, done)

    monkeypatch.setattr(layers, "arms", lambda _: BASELINES | {"fastrnn": Arm(wrong, "cpu")})
    status, found = measure(tmp_path, "timings", "fastrnn", *BASELINES)
    assert (status, [row["arm"] for row in found["timings"]]) == (1, list(BASELINES))
    assert [row["arm"] for row in found["failures"]] == ["fastrnn"]

    status, found = measure(tmp_path, "parity", "fastrnn")
    assert status == 1
    assert found["parity"][0]["error"] == pytest.approx(factor - 1, nan_ok=True)


@pytest.mark.parametrize("backward", [False, True])
def test_only_a_call_with_backward_is_in_training_mode(backward):
    modes = []
    call = ArmCall(Case(named(SMALL)._replace(backward=backward), "cpu", "float32"), Arm(plain))
    call.layer.register_forward_hook(lambda layer, *_: modes.append(layer.training))
    call()
    assert modes == [backward]


@pytest.fixture
def compare(monkeypatch):
    """With the GPU's own meters stood in for, so that the rest does not first run there."""

    def compare(capture):
        monkeypatch.setattr(meters, "capture", capture)
        monkeypatch.setattr(meters, "device_seconds", lambda replay, seconds: 0.002)
        chosen = {name: arms("cpu")[name] for name in ("plain", "segment_loop", "fastrnn")}
        rows = timing.compare(Case(named(SMALL), "cpu", "float32"), chosen, 0, graphs=True)
        return {row["arm"]: row for row in saved.merged([{"timings": list(rows)}])["timings"]}

    return compare


def test_an_arm_with_no_graph_says_why_and_keeps_its_wall_time(compare):
    def capture(call):
        if not call.arm.resets:
            raise RuntimeError("operation not permitted when stream is capturing")
        results = call()
        return lambda: torch._foreach_copy_(results, call()), results

    rows = compare(capture)
    assert all(row["median_ms"] > 0 for row in rows.values())
    assert [row.get("device_ms") for row in rows.values()] == [None, None, 2]
    assert "not permitted" in rows["plain"]["no_graph"]
    assert "on the host" in rows["segment_loop"]["no_graph"]


def test_a_graph_that_computes_nothing_is_not_timed(compare):
    ours = compare(lambda call: (lambda: None, call()))["fastrnn"]
    assert "device_ms" not in ours
    assert "as a graph, ValueError: it differs from the reference by nan" in ours["failure"]


def test_baselines_run_in_float16_beside_our_bfloat16():
    case = Case(named(SMALL), "cpu", "bfloat16")
    for name, dtype in (("split_and_pad", torch.float16), ("fastrnn", torch.bfloat16)):
        call = ArmCall(case, arms("cpu")[name])
        results = call()
        call.check(call.error(results))
        assert results[0].dtype == dtype
        with pytest.raises(ValueError, match="differs"):
            call.check(call.error([1.1 * result for result in results]))


def test_every_swept_size_reaches_ten_times_its_workload():
    sac = named("sac")
    for axis in "BTH":
        assert max(workloads.SWEEPS[axis]) == 10 * getattr(sac, SIZES[axis])


@pytest.mark.parametrize(
    ("budget", "seconds", "calls", "timed"),
    [(0.5, 0.06, 12, 10), (0.5, 2, 3, 2), (1.5, 2, 8, 7), (0.5, 8, 2, 1), (1.5, 15, 1, 1)],
)
def test_a_slow_call_is_repeated_less(budget, seconds, calls, timed, monkeypatch):
    monkeypatch.setattr(meters, "wall_seconds", lambda function, _: (function(), seconds)[1])
    count = itertools.count()
    timer = timing.Timer(lambda: next(count), "cpu")
    timer.warm_up()
    timing.take_turns([timer], budget)
    summary = timer.summary()
    assert (next(count), summary["calls"], summary["median_ms"]) == (calls, timed, 1e3 * seconds)


def test_peak_memory_sees_what_was_freed_again():
    torch.ones(1 << 22).sum()  # leaves the allocator with memory to reuse
    with meters.small_pages(), meters.peak_memory("cpu") as peak:
        torch.ones(1 << 22).sum()
    assert peak[0] == pytest.approx(4 << 22, rel=0.15)
