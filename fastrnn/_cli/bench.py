"""`fastrnn bench` times every route beside torch's layer and the loops that reset it."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from fastrnn._bench import timing
from fastrnn._bench.arms import BASELINES, RESETTING, SCAN_BASELINES, ours
from fastrnn._bench.calls import Case
from fastrnn._bench.timing import Row
from fastrnn._bench.workloads import SCAN_LAYERS, WORKLOADS, Workload, named, quick
from fastrnn._cli import machine
from fastrnn._kernels import gpu
from fastrnn._kernels.contract import Job, Sizes
from fastrnn._kernels.scan.contract import scan_job
from fastrnn._ops import choice, preferences
from fastrnn._ops.shapes import check_limits

_SECONDS = 20  # of timing in all; checks, warm-ups and the slowest arms take the rest of a minute
_MOST_SECONDS_AN_ARM = 1
_SCAN_SHAPES = ["MinGRU,B=64,T=32,I=128,H=128", "LRU,B=16,T=128,I=128,H=128"]
_LEGEND = """
wall, ms    the median time of one eager call
over plain  the speed over torch's layer with no resets (for MinGRU and LRU, a loop in torch)
over loops  the speed over the fastest baseline that resets
error       the worst relative error of the output and the gradients, against float64
device, ms  on a GPU, the time of the call's replay as a CUDA graph
auto        the route that backend="auto" takes
fastest     the route with the least wall time plus, on a GPU, device time"""


class Shape(NamedTuple):
    name: str
    workload: Workload
    jobs: list[Job]  # the first layer's, then that of any above it


def run(shapes: list[str] | None, json_file: Path | None, save: bool) -> int:
    # As tensors report it, with a GPU's index.
    device = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
    names = shapes or [*quick(device.type), *_SCAN_SHAPES]
    todo = [_shape(name, device) for name in dict.fromkeys(names)]
    if json_file:
        _check_json_file(json_file)
    if save:
        _check_saving()

    described = machine.describe() | {"precision": gpu.precision(device, torch.float32)}
    described["threads"] = str(torch.get_num_threads())
    for name, value in described.items():
        print(f"{name:<10} {value}")
    results = []
    for shape in todo:
        print(f"\n{_title(shape)}", flush=True)
        results.append(_measure(shape, _SECONDS / len(todo)))
        print(_table(results[-1], device), flush=True)
    print(_LEGEND)

    if json_file:
        json_file.write_text(json.dumps({"machine": described, "shapes": results}, indent=1) + "\n")
    if save:
        _save(todo, results, device)
    failed = [name for found in results for name, row in found["arms"].items() if "failure" in row]
    return int(bool(set(failed) - set(BASELINES)))


def _shape(name: str, device: torch.device) -> Shape:
    try:
        workload = named(name)
        jobs = _jobs(workload, device)
        for job in jobs:
            check_limits(job.sizes)
    except ValueError as error:
        raise SystemExit(f"fastrnn: --shape {name!r}: {error}") from error
    return Shape(name, workload, jobs)


def _jobs(workload: Workload, device: torch.device) -> list[Job]:
    _, rows, steps, inputs, hidden, layers, backward = workload[:7]
    if kind := SCAN_LAYERS.get(workload.cell):
        layer = kind(inputs, hidden, device="meta")
        scan, (width,) = layer._kind(steps, device, torch.float32), layer.state_sizes
        return [scan_job(scan, steps, rows, width, device, torch.float32, backward)]
    cell, precision = workload.record.name, gpu.precision(device, torch.float32)
    sizes = [Sizes.of(cell, steps, rows, each, hidden) for each in (inputs, hidden)[:layers]]
    return [
        Job(cell, False, each, device, torch.float32, precision, backward, True) for each in sizes
    ]


def _check_json_file(path: Path) -> None:
    try:
        existed = path.exists() or path.is_symlink()
        path.open("a").close()
    except OSError as error:
        raise SystemExit(
            f"fastrnn: --json {path}: {error.strerror}. Name a file in a folder that exists and "
            "that you can write to"
        ) from error
    if not existed:
        path.unlink()


def _check_saving() -> None:
    try:
        path = preferences.path()
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
        if path.exists():
            path.read_bytes()
    except (OSError, RuntimeError) as error:
        raise SystemExit(
            f"fastrnn: --save: {error}. Set FASTRNN_CACHE_DIR to a folder that you can write to"
        ) from error


def _measure(shape: Shape, seconds: float) -> Row:
    """Times a shape's arms, and names the fastest route and the one that "auto" takes."""
    first = shape.jobs[0]
    backends = choice.backends_for(first.device)
    offered = [
        [candidate.name for candidate in choice.candidates(job, *backends)] for job in shape.jobs
    ]
    routes = [name for name in offered[0] if name in offered[-1]]
    baselines = SCAN_BASELINES if shape.workload.cell in SCAN_LAYERS else BASELINES
    arms = {name: ours(name) for name in routes or ["auto"]} | baselines
    seconds = min(seconds / len(arms), _MOST_SECONDS_AN_ARM)
    rows: dict[str, Row] = {name: {} for name in arms}
    chosen = None
    try:
        chosen = choice.choose("auto", first)
        case = Case(shape.workload, first.device.type, first.precision)
        graphs = first.device.type == "cuda"
        for row in timing.compare(case, arms, seconds, seconds / 2, graphs):
            rows[row.pop("arm")].update(row)
    except (MemoryError, RuntimeError) as failure:  # too large, so the other shapes go on
        rows = {name: {"failure": timing.cause(failure)} for name in arms}
    # Eager calls pay the wall time, and graphed ones the device's.
    costs = {
        name: rows[name]["median_ms"] + rows[name].get("device_ms", 0)
        for name in routes
        if "failure" not in rows[name]
    }
    return {
        "shape": shape.name,
        **{key: value for key, value in shape.workload._asdict().items() if key != "gpu_only"},
        "auto": chosen.candidate.name if chosen else None,
        "fastest": min(costs, key=costs.__getitem__, default=None),
        "arms": rows,
    }


def _title(shape: Shape) -> str:
    text = "{cell},B={rows},T={steps},I={inputs},H={hidden}".format_map(shape.workload._asdict())
    text += f",layers={shape.workload.layers}" * (shape.workload.layers > 1)
    text += ", with backward" if shape.workload.backward else ", forward alone"
    return f"{shape.name}: {text}" if shape.name in WORKLOADS else text


def _table(found: Row, device: torch.device) -> str:
    arms = found["arms"]
    plain = arms["plain"]
    loops = [arms[name]["median_ms"] for name in RESETTING if "median_ms" in arms.get(name, ())]

    def speed(theirs: float | None, ours: float | None) -> str:
        return f"{theirs / ours:.2f}x" if theirs and ours else "-"

    header = ["wall, ms", "over plain", "over loops", "error"]
    header += ["device, ms", "over plain"] * (device.type == "cuda")
    lines = [("", header, "")]
    for name, row in arms.items():
        wall, on_device = row.get("median_ms"), row.get("device_ms")
        cells = [
            f"{wall:.3f}" if wall else "-",
            speed(plain.get("median_ms"), wall),
            speed(min(loops, default=None), wall),
            f"{row['error']:.0e}" if "error" in row else "-",
            f"{on_device:.3f}" if on_device else "-",
            speed(plain.get("device_ms"), on_device),
        ]
        notes = [role for role in ("auto", "fastest") if found[role] == name]
        notes += [f"FAILED: {row['failure']}"] if "failure" in row else []
        notes += [f"no graph: {row['no_graph']}"] if "no_graph" in row else []
        lines.append((name, cells[: len(header)], ", ".join(notes)))
    return "\n".join(
        f"  {name:<16}{''.join(f'{cell:>12}' for cell in cells)}  {note}".rstrip()
        for name, cells, note in lines
    )


def _save(shapes: list[Shape], results: list[Row], device: torch.device) -> None:
    winners = [(s, found["fastest"]) for s, found in zip(shapes, results, strict=True)]
    routes = {job: name for shape, name in winners if name for job in shape.jobs}
    if routes:
        preferences.save(device, routes)
        choice.forget()
        print(f'\nFrom now on "auto" takes the fastest routes, as saved in {preferences.path()}')
    else:
        print("\nNothing was saved, since no route served these shapes: see `fastrnn check`")
