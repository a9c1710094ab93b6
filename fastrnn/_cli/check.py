"""`fastrnn check` compares every route of every backend with the reference, on this machine.

Each backend's kernels run in a process of their own, since one that faults ends its process.
"""

import itertools
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

import torch

from fastrnn._cells import CELLS
from fastrnn._cli import machine
from fastrnn._kernels.contract import Job, KernelFailure, Sizes
from fastrnn._kernels.scan.contract import SCANS, scan_job
from fastrnn._ops import choice, verify
from fastrnn._ops.launch import Candidate

# I and H. Compiled code may depend on H in steps of 32 up to 128, and on whether sizes are aligned.
_NARROW, _ALIGNED, _RAGGED, _FULL, _WIDE = (19, 30), (24, 64), (37, 90), (32, 128), (48, 264)
_WIDTHS = _NARROW, _ALIGNED, _RAGGED, _FULL, _WIDE
# T, B, and whether there are gradients. These four calls cover every pair of values.
_CALLS = [(5, 70, True), (5, 5, False), (1, 5, True), (1, 70, False)]
# A GPU compiles a dozen programs for each layer, so it checks only these. Between them, each route
# meets every cell, and every precision that it serves. A user's own layer is checked at first use.
_GPU_LAYERS = [
    ("lstm", "tf32", _FULL),
    ("lstm", "tf32", _WIDE),
    ("lstm", "bfloat16", _ALIGNED),
    ("gru", "tf32", _RAGGED),
    ("gru", "float32", _NARROW),
    ("gru", "float16", _ALIGNED),
    ("rnn_tanh", "tf32", _NARROW),
    ("rnn_relu", "tf32", _ALIGNED),
]
_CPU_LAYERS = list(itertools.product(CELLS, ("float32", "float16", "bfloat16"), _WIDTHS))
# A scan is compiled for its dtype, and for no size.
_GPU_SCANS = [(kind, torch.float32) for kind in SCANS]
_GPU_SCANS += [("mingru", torch.float16), ("fixed_complex_scan", torch.bfloat16)]
_CPU_SCANS = list(itertools.product(SCANS, (torch.float32, torch.float16, torch.bfloat16)))
_TIMEOUT = 300.0  # seconds for one job, compilation included
_WORKER = "from fastrnn._cli import check; check.work(*sys.argv[1:])"
_BEGINS = "begins "  # a worker prints this before each job, so that a crash can be traced to it
_FAILURES = ("FAILED", "MISMATCH")
_SLOWER = "Layers there call torch's own layer between resets, which is slower."
_UNUSABLE = (
    "This torch cannot use it: that takes one of torch's CUDA builds that the driver supports, and "
    "a CUDA_VISIBLE_DEVICES that does not hide the card."
)

_Cases = dict[str, dict[str, dict[Job, Candidate]]]  # by route, then by precision


def run(backends: Sequence[str] = ()) -> int:
    for name, value in machine.describe().items():
        print(f"{name:<10} {value}")
    if torch.cuda.is_available():
        print("\nThe first check compiles the kernels, which takes a minute or two.", end="")
    print(flush=True)

    chosen = [name for name in choice.NAMES[1:] if name in backends or not backends]
    failed, working = False, set()
    for backend in chosen:
        for line in _report(backend):
            print(f"{backend:<10} {line}", flush=True)
            failed |= line.startswith(_FAILURES)
            working |= {backend} if line.startswith("ok") else set()
    on_a_gpu = {"cuda", "triton"}
    if on_a_gpu <= set(chosen) and not on_a_gpu & working and (gpu := machine.gpu()):
        print(f"\nNo kernel of fastrnn serves this machine's GPU, {gpu.name}.")
        print(_SLOWER if gpu.usable else _UNUSABLE)
    return int(failed)


def _report(backend: str) -> Iterator[str]:
    device = _device(backend)
    if backend == "reference":
        jobs = list(_jobs(device, [(cell, "float32", _NARROW) for cell in CELLS]))
        errors = [verify.error_of_the_reference(job) for job in jobs]
        yield _summary(f"float32 on {device}", jobs, errors)
    elif reason := choice.refusal(backend, device, torch.float32):
        yield f"unavailable: {reason}"
    else:
        yield from _supervise(backend)


def _device(backend: str) -> torch.device:
    if backend == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _supervise(backend: str) -> Iterator[str]:
    """Yields a worker's report. If it dies on a route, another goes on with the later routes."""
    # With `-m`, a checkout in the working directory would hide the installed package.
    code = f"import sys; sys.path[:] = {sys.path!r}; {_WORKER}"
    begun: set[str] = set()
    while True:
        route, job, hung = None, "", threading.Event()
        command = [sys.executable, "-c", code, backend, *begun]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            for line in _lines(worker, hung):
                if line.startswith(_BEGINS):
                    route, job = line.removeprefix(_BEGINS).split(maxsplit=1)
                    begun.add(route)
                else:
                    yield line
        if not worker.returncode:
            return
        end = f"ended with status {worker.returncode}"
        end = f"gave no answer in {_TIMEOUT:.0f} s" if hung.is_set() else end
        if route is None:
            yield f"FAILED: its process {end}"
            return
        yield f"FAILED: route {route} at {job}: its process {end}"


def _lines(worker: "subprocess.Popen[str]", hung: threading.Event) -> Iterator[str]:
    def give_up() -> None:
        hung.set()
        worker.kill()

    assert worker.stdout is not None
    while True:
        timer = threading.Timer(_TIMEOUT, give_up)
        timer.start()
        try:
            line = worker.stdout.readline()
        finally:
            timer.cancel()
        if not line:
            return
        yield line.rstrip()


def work(backend: str, *skipped: str) -> None:
    """Prints a line for each route and precision."""
    scans = _by_route(backend, _scan_jobs(backend))
    routes = _check_jobs(backend) | {f"scan/{route}": cases for route, cases in scans.items()}
    if not routes:
        print("FAILED: the backend loads here, but has no route in a new process")
    for route, by_precision in routes.items():
        for candidates in () if route in skipped else by_precision.values():
            print(_check(route, list(candidates.values())), flush=True)


def _jobs(device: torch.device, layers: list[tuple[str, str, tuple[int, int]]]) -> Iterator[Job]:
    for (cell, precision, widths), (steps, rows, gradients) in itertools.product(layers, _CALLS):
        sizes = Sizes.of(cell, steps, rows, *widths)
        dtype = getattr(torch, precision, torch.float32)
        yield Job(cell, False, sizes, device, dtype, precision, gradients, True)


def _scan_jobs(backend: str) -> Iterator[Job]:
    scans, device = _CPU_SCANS if backend == "cpu" else _GPU_SCANS, _device(backend)
    for (kind, dtype), (steps, rows, gradients) in itertools.product(scans, _CALLS):
        yield scan_job(kind, steps, rows, _RAGGED[1], device, dtype, gradients)


def _check_jobs(backend: str) -> _Cases:
    """Lists the cases of the LSTM, the GRU and the RNN."""
    layers = _CPU_LAYERS if backend == "cpu" else _GPU_LAYERS
    return _by_route(backend, _jobs(_device(backend), layers))


def _by_route(backend: str, jobs: Iterator[Job]) -> _Cases:
    found: _Cases = {}
    for job in jobs:
        for candidate in choice.candidates(job, backend):
            small = candidate.route.check_job(job) or job
            group = found.setdefault(candidate.route.name, {}).setdefault(job.precision, {})
            group[small] = candidate._replace(job=small)
    return found


def _check(route: str, candidates: list[Candidate]) -> str:
    """Checks the cases of one route in one precision, and returns their line of the report."""
    first = candidates[0].job
    errors = []
    for candidate in candidates:
        job = verify.in_words(candidate.job)
        print(f"{_BEGINS}{route} {job}", flush=True)
        try:
            errors.append(verify.error(candidate))
        except (KernelFailure, torch.OutOfMemoryError) as failure:
            return f"FAILED: route {route} at {job}: {failure}"
        except verify.DeviceFault as fault:
            print(f"FAILED: {fault}", flush=True)
            raise SystemExit(1) from None
    what = f"route {route} in {first.precision} on {first.device}"
    return _summary(what, [candidate.job for candidate in candidates], errors)


def _summary(what: str, jobs: list[Job], errors: list[float]) -> str:
    worst = int(torch.tensor(errors).argmax())  # a NaN counts as the largest
    error, limit = errors[worst], verify.TOLERANCES[jobs[0].precision]
    figures = f"{what}, {len(jobs)} cases, error {error:.1e} (limit {limit:.1e})"
    if error <= limit:
        return f"ok: {figures}"
    return f"MISMATCH: {figures} at {verify.in_words(jobs[worst])}"
