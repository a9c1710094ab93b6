"""The workloads under pytest-benchmark, which can save a run and compare the next with it.

pytest benchmarks -k sac --threads 1
"""

import pytest
import torch

from benchmarks.arms import ARMS, GPU_ARMS, arms
from benchmarks.workloads import WORKLOADS
from fastrnn._bench import meters
from fastrnn._bench.calls import Call, Problem


@pytest.mark.parametrize("arm", ARMS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_layer(benchmark, pytestconfig, name, arm):
    workload, device = WORKLOADS[name], torch.device(pytestconfig.getoption("device")).type
    if device != "cuda" and (workload.gpu_only or arm in GPU_ARMS):
        pytest.skip("needs a GPU")
    torch.set_num_threads(pytestconfig.getoption("threads"))
    problem = Problem(workload, device, "tf32" if device == "cuda" else "float32")
    call = Call(problem, arms(device)[arm])
    call.check(call.error(call()))
    benchmark.group = name
    benchmark(meters.wall_seconds, call, device)
