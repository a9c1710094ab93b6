"""The benchmarks on a GPU, or on the mock one."""

import json

import pytest
import torch

from benchmarks import jobs, routes, run
from benchmarks.frameworks.__main__ import measure
from benchmarks.frameworks.workloads import WORKLOADS

pytestmark = [pytest.mark.device, pytest.mark.gpu, pytest.mark.filterwarnings("error:fastrnn ")]
SMALL = {"environments": 4, "steps": 8, "hidden": 8, "mlp": (8,), "window": 4, "epochs": 1}
SHAPE = "GRU,B=3,T=2,I=4,H=8"


@pytest.mark.first_use
@pytest.mark.parametrize("name", ["rsl_rl-short", "rsl_rl-distillation", "rl_games", "sb3"])
def test_an_adapters_update_takes_our_kernels_and_learns_stocks_weights(name, tmp_path):
    workload = WORKLOADS[name]
    small = workload._replace(sizes=workload.sizes._replace(**SMALL, ends=0.2), on_gpu={})
    try:
        row = measure(small, "cuda", 0, str(tmp_path))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert routes.taken().startswith("cuda/")
    assert 0 < row["difference"] < 1e-3


def results(folder, *flags):
    limits = "--shape-limit", "900", "--limit", "3600", "--seconds-per-arm", "0"
    status = run.main(["--workloads", SHAPE, *limits, "--out", str(folder), *flags])
    return status, json.loads((folder / "results.json").read_text())


def with_commands(monkeypatch, code_by_module):
    """Has each job of a module run some code first."""

    def changed(stage, options):
        for job in jobs.jobs(stage, options):
            if job.command[1] == "-m" and (code := code_by_module.get(module := job.command[2])):
                code += f"\nimport runpy; runpy.run_module({module!r}, run_name='__main__')"
                job = job._replace(command=[job.command[0], "-c", code, *job.command[3:]])
            yield job

    monkeypatch.setattr(run, "jobs", changed)


def test_a_route_that_was_passed_over_is_a_problem(tmp_path, monkeypatch, capsys):
    code = """from fastrnn._ops import verify
verify.fault = lambda candidate: None if "cublas" in candidate.name else "it is wrong"
"""
    with_commands(monkeypatch, {"benchmarks.layers": code})
    status, found = results(tmp_path, "--stages", "headline", "--arms", "fastrnn", "plain")
    figures, _, problems = capsys.readouterr().out.partition("Problems:")
    assert (status, set(found["jobs"].values())) == (1, {"ok"})
    assert f"| {SHAPE} | fastrnn (cuda/cublas) |" in figures
    assert "passing over its route 'cuda/row': it is wrong" in problems


@pytest.mark.slow
def test_the_first_call_runs_to_its_end(tmp_path, monkeypatch, capsys):
    """With small agents and frameworks, and without installing or building in the checkout."""
    agents = """from benchmarks.training.sessions import WORKLOADS as all
all["sac"] = all["sac"]._replace(rows=2, cfg={"gradient_steps": 1, "batch_size": 2})
all["ppo"] = all["ppo"]._replace(rows=4, cfg=all["ppo"].cfg | {"learning_epochs": 1})
"""
    adapters = f"""from benchmarks.frameworks.workloads import WORKLOADS as all
all |= {{k: w._replace(sizes=w.sizes._replace(**{SMALL}), on_gpu={{}}) for k, w in all.items()}}
"""
    with_commands(monkeypatch, {"benchmarks.training": agents, "benchmarks.frameworks": adapters})
    monkeypatch.setattr(jobs, "GPU_TESTS", [f"{name} and 64 and lstm" for name in jobs.GPU_TESTS])
    status, found = results(tmp_path, "--stages", *jobs.FIRST_CALL[1:])
    report = capsys.readouterr().out
    assert (status, "Problems" in report) == (0, False), report
    assert all(row["route"] for row in found["timings"] if row["arm"].startswith("fastrnn"))
    assert all(f"| {name} | cuda/" in report for name in ("sac", "ppo"))
    assert len(found["frameworks"]) == len(WORKLOADS)
