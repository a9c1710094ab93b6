import itertools
import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import arms, layers, meters, race, workloads
from benchmarks.calls import Call
from benchmarks.workloads import Workload, named

SMALL = "GRU,B=3,T=4,I=2,H=5,done=0.5"


def measure(folder, part, *arm_names):
    path = folder / "rows.jsonl"
    flags = f"--device cpu --precision float32 --threads 1 --seconds 0 --out {path}".split()
    status = layers.main([part, "--workloads", SMALL, *flags, "--arms", *arm_names])
    return status, [json.loads(line) for line in path.read_text().splitlines()]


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
    status, rows = measure(tmp_path, "scaling", "fastrnn")
    shapes = [(w.rows, w.steps, w.done) for w in (named(row["workload"]) for row in rows)]
    assert (status, shapes) == (0, [(3, 4, 0), (3, 4, 0.5), (30, 4, 0), (3, 40, 0)])


def test_a_wrong_arm_is_not_timed_and_the_others_are(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(layers, "SWEEPS", {"H": (3,)})
    monkeypatch.setitem(arms.ARMS, "split_and_pad", arms.plain)
    status, rows = measure(tmp_path, "sweeps", "split_and_pad", "segment_loop")
    assert (status, [row["arm"] for row in rows]) == (1, ["segment_loop"])
    assert "split_and_pad differs from fastrnn" in capsys.readouterr().out


def test_a_gpu_gives_device_time_and_replays_what_can_be_captured(tmp_path, monkeypatch):
    """With the GPU's own meters stood in for, since the suite must not first run there."""

    def graphed(call):
        if call.arm == "plain":
            raise RuntimeError("operation not permitted when stream is capturing")
        return call

    monkeypatch.setattr(layers, "Call", lambda *given: Call(*given[:2], "cpu", given[3]))
    monkeypatch.setattr(layers, "Runner", lambda function, device: race.Runner(function, "cpu"))
    monkeypatch.setattr(layers.ceilings, "measure", lambda device, precision: {})
    monkeypatch.setattr(meters, "kernel_seconds", lambda function: 0.002)
    monkeypatch.setattr(meters, "graphed", graphed)
    names = ["plain", "segment_loop", "fastrnn"]
    status, (_, *eager, replay) = measure(tmp_path, "timings", *names, "--device", "cuda")
    assert [(row["arm"], row["device_ms"]) for row in eager] == [(name, 2) for name in names]
    assert (status, replay["arm"], replay["graphed"]) == (1, "fastrnn", True)


def test_bfloat16_is_checked_against_float16_baselines():
    call = Call(named(SMALL), "split_and_pad", "cpu", "bfloat16")
    results = call()
    call.check(results)
    assert results[0].dtype == torch.float16
    with pytest.raises(ValueError, match="differs"):
        call.check([1.1 * result for result in results])


def test_every_swept_size_reaches_ten_times_its_workload():
    sac = named("sac")
    for axis in "BTH":
        assert max(workloads.SWEEPS[axis]) == 10 * getattr(sac, workloads.SIZES[axis])


@pytest.mark.parametrize(
    ("budget", "seconds", "calls", "timed"),
    [(0.5, 0.06, 12, 10), (0.5, 2, 3, 2), (1.5, 2, 8, 7), (0.5, 8, 2, 1), (1.5, 15, 1, 1)],
)
def test_a_slow_call_is_repeated_less(budget, seconds, calls, timed, monkeypatch):
    monkeypatch.setattr(meters, "wall_seconds", lambda function, _: (function(), seconds)[1])
    count = itertools.count()
    runner = race.Runner(lambda: next(count), "cpu")
    runner.warm_up()
    race.race([runner], budget)
    summary = runner.summary()
    assert (next(count), summary["calls"], summary["median_ms"]) == (calls, timed, 1e3 * seconds)


def test_peak_memory_sees_what_was_freed_again():
    torch.ones(1 << 22).sum()  # leaves the allocator with memory to reuse
    with meters.small_pages(), meters.peak_memory("cpu") as peak:
        torch.ones(1 << 22).sum()
    assert peak[0] == pytest.approx(4 << 22, rel=0.15)
