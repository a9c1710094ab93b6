"""Forward and backward of one layer, in float32 (tf32 on a GPU, as torch defaults to).

pytest benchmarks -k sac --threads 1
"""

import json
import os

import pytest
import torch

from benchmarks.arms import ARMS, GPU_ARMS, ours
from benchmarks.workloads import DONE_RATE, WORKLOADS

_WARM_UP_CALLS = 2


@pytest.mark.parametrize("arm", ARMS)
@pytest.mark.parametrize("name", WORKLOADS)
def test_layer(benchmark, pytestconfig, name, arm):
    workload, device = WORKLOADS[name], torch.device(pytestconfig.getoption("device"))
    gpu = device.type == "cuda"
    if not gpu and (workload.gpu_only or arm in GPU_ARMS):
        pytest.skip("needs a GPU")
    torch.set_num_threads(pytestconfig.getoption("threads"))
    torch.manual_seed(0)

    cell, rows, steps, inputs, hidden, layers, backward, _ = workload
    layer = getattr(torch.nn, cell)(inputs, hidden, layers, device=device)
    done = (torch.rand(steps, rows) < DONE_RATE).to(device)
    x = torch.randn(steps, rows, inputs, device=device, requires_grad=backward)
    state = torch.randn(1 + (cell == "LSTM"), layers, rows, hidden, device=device).tanh().unbind()
    grad = torch.randn(steps, rows, hidden, device=device)
    leaves = [x, *layer.parameters()]

    def run(forward):
        with torch.set_grad_enabled(backward):
            out = forward(x, state)
        grads = torch.autograd.grad(out, leaves, grad) if backward else ()
        if gpu:
            torch.cuda.synchronize(device)
        return out.detach(), *grads

    forward = ARMS[arm](layer, done)
    expected = run(ours(layer, torch.zeros_like(done) if arm == "plain" else done))
    for found, wanted in zip(run(forward), expected, strict=True):
        assert (found - wanted).norm() <= (5e-3 if gpu else 1e-4) * wanted.norm()
    del expected, found, wanted
    for _ in range(_WARM_UP_CALLS):
        run(forward)

    benchmark.group = name
    benchmark(run, forward)
    if path := os.environ.get("FASTRNN_TIMINGS"):  # for `benchmarks.run`
        stats = benchmark.stats.stats
        row = {
            "workload": name,
            "arm": arm,
            "threads": torch.get_num_threads(),
            "calls": stats.rounds,
        }
        row |= {
            f"{key}_ms": round(getattr(stats, key) * 1e3, 4) for key in ("median", "min", "iqr")
        }
        with open(path, "a") as file:
            print(json.dumps(row), file=file)
