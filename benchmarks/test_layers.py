"""The workloads under pytest-benchmark, which can save a run and compare the next with it.

pytest benchmarks -k sac --threads 1
"""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import fastrnn
from benchmarks.arms import ARMS, GPU_ARMS, arms
from benchmarks.workloads import WORKLOADS, named
from fastrnn._bench import meters
from fastrnn._bench.calls import ArmCall, Case


@pytest.mark.parametrize("arm", ARMS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_layer(benchmark, pytestconfig, name, arm):
    workload, device = WORKLOADS[name], torch.device(pytestconfig.getoption("device")).type
    if device != "cuda" and (workload.gpu_only or arm in GPU_ARMS):
        pytest.skip("needs a GPU")
    torch.set_num_threads(pytestconfig.getoption("threads"))
    case = Case(workload, device, "tf32" if device == "cuda" else "float32")
    call = ArmCall(case, arms(device)[arm])
    call.check(call.error(call()))
    benchmark.group = name
    benchmark(meters.wall_seconds, call, device)


CALLS = {
    "float32": {},
    "stacked": {"num_layers": 2, "bidirectional": True},
    "projected": {"proj_size": 64},
    "packed": {},
    **{name: {"dtype": getattr(torch, name)} for name in ("float64", "float16", "bfloat16")},
}


@pytest.mark.parametrize("package", [fastrnn, torch.nn], ids=["ours", "torch"])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("call", CALLS)
def test_without_a_mask(benchmark, pytestconfig, call, cell, backward, package):
    if call == "projected" and cell != "LSTM":
        pytest.skip("only an LSTM projects")
    torch.set_num_threads(pytestconfig.getoption("threads"))
    workload = named(f"sac,{cell}")
    layer = workload.record.build(package, workload.inputs, workload.hidden, **CALLS[call])
    x = torch.randn(workload.steps, workload.rows, workload.inputs, dtype=CALLS[call].get("dtype"))
    if call == "packed":
        x = pack_sequence([x[: len(x) - row // 8, row] for row in range(workload.rows)])

    def run():
        with torch.set_grad_enabled(backward):
            out = layer(x)[0]
        if backward:
            (out.data if call == "packed" else out).sum().backward()

    benchmark.group = f"{call} {cell}{' with backward' * backward}"
    benchmark(run)
