import json
import sys

import pytest

from benchmarks import run


def results(folder, *flags):
    status = run.main(["--device", "cpu", "--stages", "benchmarks", "--out", str(folder), *flags])
    return status, json.loads((folder / "results.json").read_text())


def test_writes_timings_with_their_hardware(tmp_path):
    flags = "--workloads sac --arms fastrnn plain --threads 1 --seconds-per-arm 0"
    status, found = results(tmp_path, *flags.split())
    assert status == 0
    assert all(found["machine"][key] for key in ("cpu", "cores", "python", "torch"))
    ours, plain = found["timings"]
    assert (ours["arm"], plain["arm"], ours["threads"]) == ("fastrnn", "plain", 1)
    assert f"{plain['median_ms'] / ours['median_ms']:.2f}x" in (tmp_path / "table.md").read_text()


def test_one_failure_costs_nothing_else(tmp_path, monkeypatch):
    jobs = [
        run.Job("hangs", 0.5, [sys.executable, "-c", "import time; time.sleep(600)"]),
        run.Job("crashes", 60, [sys.executable, "-c", "raise SystemExit(3)"]),
        run.Job("is missing", 60, [str(tmp_path / "absent")]),
        run.Job("works", 60, [sys.executable, "-c", "print('all is well')"]),
    ]
    monkeypatch.setattr(run, "jobs", lambda stage, options: jobs)
    status, found = results(tmp_path)
    assert status == 1
    hangs, crashes, missing, works = found["jobs"].values()
    assert (hangs[:9], crashes, missing[:7]) == ("timed out", "failed with status 3", "failed:")
    assert works == "ok"
    assert "all is well" in (tmp_path / "log.txt").read_text()


def test_nothing_starts_after_the_limit(tmp_path):
    status, found = results(tmp_path, "--limit", "0")
    assert (status, set(found["jobs"].values())) == (1, {"not run: out of time"})


def test_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(run.torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no GPU"):
        run.main([])
