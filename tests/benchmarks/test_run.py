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
    assert ours["calls"] >= 5
    assert ours["peak_mib"] > 3 * 0.9  # it saves 5 of [T, B, H], and returns one
    (ceiling,) = found["ceilings"]
    assert min(ceiling["gflops"], ceiling["gb_a_second"]) > 0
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


def test_a_slow_stage_leaves_the_next_its_share(tmp_path, monkeypatch):
    def jobs(stage, options):
        seconds = 600 * (stage == "tests")
        return [run.Job(stage, 600, ["sleep", str(seconds)])]

    monkeypatch.setattr(run, "jobs", jobs)
    _, found = results(tmp_path, "--stages", "tests", "training", "--limit", "4")
    assert (found["jobs"]["tests"][:9], found["jobs"]["training"]) == ("timed out", "ok")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_job_has_a_name_of_its_own(device, tmp_path):
    options = run.parse(["--device", device])
    options.rows = tmp_path
    jobs = [job for stage in ("benchmarks", "sanitizer") for job in run.jobs(stage, options)]
    assert len({job.name for job in jobs}) == len(jobs)
    measured = [job.command for job in jobs if "benchmarks.layers" in job.command]
    assert {command[3] for command in measured} == set(run.PARTS)
    assert any("hand" in command for command in measured) == (device == "cuda")


@pytest.mark.parametrize("name", ["sack", "LSTM,B=4", "sac,H=0", "sac,done=2", "sac,H=x"])
def test_a_wrong_shape_is_refused(name, capsys):
    with pytest.raises(SystemExit):
        run.parse(["--workloads", name])
    assert "expected" in capsys.readouterr().err


def test_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(run.torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no GPU"):
        run.main([])
