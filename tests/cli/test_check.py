"""`fastrnn check`. In its worker processes, stand-ins take a GPU backend's place."""

import os
import re
import time

import pytest
import torch

from fastrnn._cli import check, machine, main
from fastrnn._ops import verify
from tests.backends import stand_ins
from tests.backends.cuda.jobs import kernels
from tests.backends.programs import triton_programs
from tests.backends.stand_ins import StandIn
from tests.oracle import ALL_CELLS, GPU
from tests.processes import python

without_a_gpu = pytest.mark.skipif(GPU, reason="the stand-ins run on the CPU")


def at(stage, action):
    """A fault in a single case: the GRU of 90 in tf32."""

    def fault(now, job, filled):
        if (now, job.cell, job.sizes.hidden, job.precision) == (stage, "gru", 90, "tf32"):
            action(filled)

    return fault


def lose_the_device(filled):
    verify._wait_for = lambda device: torch.empty(-1)
    raise RuntimeError("an illegal memory access")


ROUTES = [
    StandIn("wrong", at("backward", lambda grads: grads.weights.mul_(1.01))),
    StandIn("nan", at("forward", lambda results: results.h.mul_(torch.nan))),
    StandIn("broken", at("prepare", lambda _: 1 / 0)),
    StandIn("rollout", serves=lambda job: job.sizes.steps == 1 and not job.gradients),
    StandIn("crashes", at("forward", lambda _: os._exit(139))),
    StandIn("faults", at("forward", lose_the_device)),
    StandIn("hangs", at("forward", lambda _: time.sleep(600))),
    StandIn("last"),
]


def work(names, *arguments):
    torch.set_num_threads(1)
    with stand_ins.installed(cuda=[route for route in ROUTES if route.name in names]):
        check.work(*arguments)


def report(monkeypatch, capsys, *names, status):
    worker = f"from tests.cli.test_check import work; work({names}, *sys.argv[1:])"
    monkeypatch.setattr(check, "_WORKER", worker)
    with stand_ins.installed(cuda=[]):
        assert main(["check", "--backend", "cuda"]) == status
    return capsys.readouterr().out


def assert_lines(output, *patterns):
    for pattern in patterns:
        assert re.search(f"^{pattern}", output, re.MULTILINE), (pattern, output)


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="compiles every kernel; the benchmarks' command runs it")
def test_lists_the_machine_and_every_backend():
    output = python("-m", "fastrnn", "check").stdout
    assert_lines(output, f"torch +{re.escape(torch.__version__)}", r"Triton +\d", r"NVRTC +\d")
    assert_lines(output, "GPU +none", "driver +none", "cuda +unavailable", "triton +unavailable")
    assert_lines(output, r"cpu +ok: route \w+ in float32", "reference +ok: ")
    assert "No kernel" not in output


def test_checks_every_cell_on_the_cpu_and_in_the_reference(monkeypatch, capsys):
    monkeypatch.setattr(check, "_CALLS", check._CALLS[:2])
    assert main(["check", "--backend", "reference"]) == 0
    check.work("cpu")
    output = capsys.readouterr().out
    assert_lines(output, "reference +ok: .* 8 cases", r"ok: route \w+ in bfloat16 on cpu, 40 cases")
    assert_lines(output, *(f"begins .* {cell.upper()},B=5" for cell in ALL_CELLS))
    assert_lines(output, r"ok: route scan/\w+ in float16 on cpu, 10 cases", "begins .* MINGRU,B=5")
    assert not any(failure in output for failure in check._FAILURES)


@pytest.mark.device
@pytest.mark.parametrize(("backend", "routes", "most"), [("cuda", 5, 70), ("triton", 3, 110)])
def test_few_programs_give_each_gpu_route_every_cell_and_precision(backend, routes, most):
    """Each takes about 0.4 s to compile, so two minutes leave room for a slower processor."""
    found, programs = check._check_jobs(backend), set()
    assert len(found) == routes
    for name, by_precision in found.items():
        cases = [case for group in by_precision.values() for case in group.values()]
        unserved = {"float32"} if (backend, name) == ("triton", "resident") else set()
        assert set(by_precision) == set(verify.TOLERANCES) - unserved
        assert {case.job.cell for case in cases} == set(ALL_CELLS)
        assert {case.job.gradients for case in cases} == {False, True}
        for case in cases:
            if backend == "cuda":
                programs |= {kernel.program for kernel in kernels(case.route, case.job)}
            else:
                with triton_programs() as compiled:
                    verify.error(case)
                programs |= compiled
    assert routes < len(programs) <= most


@without_a_gpu
def test_covers_each_route_and_precision_and_outlives_a_crash(monkeypatch, capsys):
    output = report(monkeypatch, capsys, "wrong", "nan", "broken", "crashes", "rollout", status=1)
    case = "GRU,B=19,T=3,I=37,H=90 in tf32"
    assert_lines(
        output,
        "cuda +ok: route wrong in float32",
        f"cuda +MISMATCH: route wrong in tf32.* at {case}",
        f"cuda +MISMATCH: route nan in tf32.* error nan .* at {case}",
        f"cuda +FAILED: route broken at {case}: .*ZeroDivisionError",
        f"cuda +FAILED: route crashes at {case}: its process ended with status 139",
        "cuda +ok: route rollout in float32",
        "cuda +ok: route rollout in tf32",
    )


@without_a_gpu
@pytest.mark.slow
def test_outlives_a_device_fault_and_a_hang(monkeypatch, capfd):
    monkeypatch.setattr(check, "_TIMEOUT", 30)
    output = report(monkeypatch, capfd, "faults", "hangs", "last", status=1)
    assert_lines(
        output,
        "cuda +FAILED: fastrnn's route 'cuda/faults' crashed",
        "cuda +FAILED: route hangs at .*no answer in 30 s",
        "cuda +ok: route last in tf32",
    )


@without_a_gpu
@pytest.mark.parametrize(
    ("usable", "advice"), [(True, "torch's own layer"), (False, "This torch cannot use it")]
)
def test_says_when_no_kernel_serves_the_gpu(monkeypatch, capsys, usable, advice):
    monkeypatch.setattr(machine, "gpu", lambda: machine.Gpu("Tesla T4 (sm_75, 15 GiB)", usable))
    monkeypatch.setattr(check.choice, "refusal", lambda *_: "expected a GPU of sm_80 or later")
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    assert_lines(output, r"GPU +Tesla T4", "No kernel of fastrnn serves this machine's GPU, Tesla")
    assert advice in output


def test_a_worker_that_finds_no_route_reports_a_failure(monkeypatch, capsys):
    monkeypatch.setattr("fastrnn._ops.choice.candidates", lambda job, backend: [])
    check.work("cpu")
    assert capsys.readouterr().out.startswith("FAILED")
