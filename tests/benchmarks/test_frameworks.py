import json

import pytest
import torch

from benchmarks import headline, jobs, run, saved
from benchmarks.frameworks import __main__ as command
from benchmarks.frameworks.workloads import WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_job_adds_both_arms_to_the_headlines(name, tmp_path, monkeypatch):
    small = {"environments": 4, "steps": 8, "hidden": 8, "mlp": (8,), "window": 4, "epochs": 1}
    workload = WORKLOADS[name]
    monkeypatch.setitem(WORKLOADS, name, workload._replace(sizes=workload.sizes._replace(**small)))
    options = run.parse(["--device", "cpu"])
    options.rows = tmp_path / "rows.jsonl"
    (job,) = [job for job in jobs.jobs("frameworks", options) if name in job.command]
    try:
        command.main(job.command[3:])
    finally:
        torch.set_float32_matmul_precision("highest")
    results = saved.read_rows(options.rows) | {"machine": {}, "jobs": {}}
    (row,) = json.loads(saved.dumps(results))["frameworks"]
    assert 0 < row["difference"] < 1e-3  # so they are two arms, and do the same work
    ratio = row["stock"]["update_ms"] / row["fastrnn"]["update_ms"]
    (line,) = [line for line in headline.of(results, {}, []).splitlines() if name in line]
    assert f"{ratio:.2f}x" in line
