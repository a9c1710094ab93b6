import json
import re
import sys

import pytest

from benchmarks import jobs, run

CRASH = [sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"]
HANG = ["sleep", "600"]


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
    assert ours["route"].startswith("cpu")
    assert f"{plain['median_ms'] / ours['median_ms']:.2f}x" in (tmp_path / "table.md").read_text()


@pytest.mark.parametrize("stage", ["benchmarks", "parity"], ids=["in turn", "side by side"])
def test_one_failure_costs_nothing_else(stage, tmp_path, monkeypatch, capsys):
    todo = [
        run.Job("hangs", 0.5, HANG),
        run.Job("crashes", 60, CRASH),
        run.Job("raises", 60, [sys.executable, "-c", "import absent"]),
        run.Job("is missing", 60, [str(tmp_path / "absent")]),
        run.Job("works", 60, [sys.executable, "-c", "print('all is well')"]),
    ]
    monkeypatch.setattr(run, "jobs", lambda stage, options: todo)
    status, found = results(tmp_path, "--stages", stage)
    assert (status, found["jobs"]["works"]) == (1, "ok")
    assert "all is well" in (tmp_path / "log.txt").read_text()
    problems = capsys.readouterr().out.partition("Problems:")[2]
    assert "- hangs: timed out" in problems
    assert "- crashes: crashed: Killed" in problems
    assert "- raises: failed with status 1: ModuleNotFoundError" in problems
    assert "- is missing: failed: " in problems


@pytest.mark.slow
def test_a_rehearsal_with_a_crash_and_a_hang_reports_the_rest(tmp_path, monkeypatch, capsys):
    faults = {"timings of ant": CRASH, "training ppo (fastrnn)": HANG}

    def faulty(stage, options):
        for job in jobs.jobs(stage, options):
            fault = next((faults[name] for name in faults if job.name.startswith(name)), None)
            yield job._replace(command=fault, seconds=5) if fault else job

    monkeypatch.setattr(run, "jobs", faulty)
    flags = "--device cpu --stages parity headline training kernels --workloads sac ant step"
    flags += " --parts timings kernels --threads 1 --shape-limit 600 --limit 3600"  # a busy machine
    assert run.main([*flags.split(), "--out", str(tmp_path)]) == 1
    errors, layers, agents, problems = re.split(
        "Layers:|Agents:|Problems:", capsys.readouterr().out.partition("Worst error")[2]
    )
    assert "| fastrnn | float32 |" in errors
    measured = re.findall(r"^\| (\w+) \| fastrnn \|.*x", layers, re.M)
    assert measured == ["sac", "step"]
    assert re.search(r"\| ppo \| cpu\S* \| - \| [\d.]+ \| [\d.]+ \| - \| .*x", agents)
    assert re.search(r"\| sac \| cpu\S*( \| [\d.]+){3}( \| \S+x\S*){2}", agents)
    assert problems.count("\n- ") == 2


def test_nothing_starts_after_the_limit(tmp_path):
    status, found = results(tmp_path, "--limit", "0")
    assert (status, set(found["jobs"].values())) == (1, {"not run: out of time"})


def test_a_slow_stage_leaves_the_next_its_share(tmp_path, monkeypatch):
    todo = {"tests": [run.Job("hangs", 600, HANG)], "soaks": [run.Job("next", 60, ["true"])]}
    monkeypatch.setattr(run, "jobs", lambda stage, options: todo[stage])
    _, found = results(tmp_path, "--stages", *todo, "--limit", "2")
    assert (found["jobs"]["hangs"][:9], found["jobs"]["next"]) == ("timed out", "ok")


def test_a_slow_install_is_not_cut_short():
    found = run.deadlines(jobs.FIRST_CALL, 480)
    assert found["install"] == 480 > found["parity"]


def test_what_its_stage_had_no_time_for_runs_at_the_end(tmp_path, monkeypatch):
    todo = {"repeats": [run.Job("late", 60, ["true"])], "soaks": [run.Job("next", 60, ["true"])]}
    monkeypatch.setattr(run, "jobs", lambda stage, options: todo[stage])
    monkeypatch.setitem(jobs.STAGES, "repeats", jobs.STAGES["repeats"]._replace(share=0))
    assert results(tmp_path, "--stages", *todo)[0] == 0
    log = re.findall(r"===== (\w+: \w+)", (tmp_path / "log.txt").read_text())
    assert log == ["late: not", "next: ok", "late: ok"]


def planned(stage, *flags):
    options = run.parse(flags)
    options.rows, options.results = "rows", {"jobs": {}}
    return options, list(run.jobs(stage, options))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_job_has_a_name_of_its_own(device):
    """On a GPU, the two stages that are left out are part of "benchmarks" too."""
    stages = [stage for stage in jobs.STAGES if stage not in ("headline", "kernels")]
    flags = "--device", device, "--stages", *stages
    todo = [job for stage in stages for job in planned(stage, *flags)[1]]
    assert len({job.name for job in todo}) == len(todo)
    measured = [job.command for job in todo if "benchmarks.layers" in job.command]
    parts = {"parity", *run.PARTS} - ({"kernels"} if device == "cpu" else set())
    assert {command[3] for command in measured} == parts
    assert any("hand" in command for command in measured) == (device == "cuda")


def test_the_first_call_starts_with_the_headlines_and_leaves_out_the_long_jobs():
    options = run.parse([])
    assert options.limit <= 480
    assert [*options.stages[:4]] == ["install", "parity", "headline", "training"]
    todo = [job for stage in options.stages for job in planned(stage)[1]]
    assert not [job for job in todo if {"--soak", "device and not slow"} & {*job.command}]


def test_a_backend_that_failed_its_parity_is_timed_apart_from_the_others():
    options, _ = planned("headline", "--workloads", "sac", "ant")
    checks = {job.name: "crashed" for job in run.jobs("parity", options)}
    passed = [("fastrnn", "sac"), ("fastrnn_triton", "sac"), ("fastrnn_triton", "ant")]
    rows = [{"arm": a, "workload": w, "precision": "tf32", "error": 1e-4} for a, w in passed]
    options.results = {"jobs": checks, "parity": rows}
    sac, ant, apart = ({*job.command} for job in run.jobs("headline", options))
    assert {"sac", "plain", "fastrnn", "fastrnn_triton"} <= sac
    assert ant & {"ant", "plain", "fastrnn", "fastrnn_triton"} == {"ant", "plain", "fastrnn_triton"}
    assert apart & {"sac", "ant", "plain", "fastrnn"} == {"ant", "fastrnn"}


def test_the_tests_that_jobs_name_exist():
    files = dict.fromkeys((*jobs.GPU_TESTS, jobs.SANITIZED), jobs.GPU_FILE)
    for name, pattern in (files | {jobs.LEARNS: "tests/skrl/**/*.py"}).items():
        text = "".join(path.read_text() for path in jobs.ROOT.glob(pattern))
        assert re.search(rf"def (?=test_)\w*{name}", text), name


@pytest.mark.parametrize("name", ["sack", "LSTM,B=4", "sac,H=0", "sac,done=2", "sac,H=x"])
def test_a_wrong_shape_is_refused(name, capsys):
    with pytest.raises(SystemExit):
        run.parse(["--workloads", name])
    assert "expected" in capsys.readouterr().err


def test_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(run.torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no GPU"):
        run.main([])
