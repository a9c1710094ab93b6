"""Our layers beside torch's where there is no mask: `python -m benchmarks.drop_in`.

Prints our time over torch's as two tables. It is one thread's CPU time, which a busy machine
disturbs least.
"""

import statistics
import time
import warnings
from typing import Any

import torch
from torch.nn.utils.rnn import pack_sequence

import fastrnn
from benchmarks.tables import markdown
from fastrnn._bench.workloads import Workload, named

RNN_SHAPES = ("sac", "ant", "long_lstm")
TURNS = 31
CASES: dict[str, dict[str, Any]] = {
    "float32": {},
    "two layers, bidirectional": {"num_layers": 2, "bidirectional": True},
    "`proj_size=64`": {"proj_size": 64},
    "`PackedSequence`": {"packed": True},
    "float64": {"dtype": torch.float64},
    "float16": {"dtype": torch.float16},
    "bfloat16": {"dtype": torch.bfloat16},
}


def cpu_seconds(layer: torch.nn.Module, x: Any, backward: bool) -> float:
    start = time.thread_time()
    with torch.set_grad_enabled(backward):
        out = layer(x)[0]
    if backward:
        (out if isinstance(out, torch.Tensor) else out.data).sum().backward()
    return time.thread_time() - start


def ratio(workload: Workload, backward: bool, packed: bool = False, **options: Any) -> float:
    rows, steps, inputs, hidden = workload[1:5]
    x: Any = torch.randn(steps, rows, inputs, dtype=options.get("dtype"))
    if packed:
        x = pack_sequence([x[: steps - row // 8, row] for row in range(rows)])
    layers = [
        workload.record.build(each, inputs, hidden, **options) for each in (fastrnn, torch.nn)
    ]
    turns = [[cpu_seconds(layer, x, backward) for layer in layers] for _ in range(TURNS)]
    return statistics.median(ours / theirs for ours, theirs in turns)


def figures(shape: str, cells: list[str], **options: Any) -> list[str]:
    workloads = [named(f"{shape},{cell}") for cell in cells]
    return [f"{ratio(each, back, **options):.2f}" for each in workloads for back in (False, True)]


def rnn_table() -> str:
    lines = []
    for shape in RNN_SHAPES:
        name = "B={rows}, T={steps}, I={inputs}, H={hidden}".format_map(named(shape)._asdict())
        lines.append([name, *figures(shape, ["RNN_TANH", "RNN_RELU"])])
    return markdown(["RNN in float32", "tanh", "with backward", "ReLU", "with backward"], lines)


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "LSTM with projections")
    lines = []
    for name, options in CASES.items():
        cells = ["LSTM"] if "proj_size" in options else ["LSTM", "GRU"]
        found = figures("sac", cells, **options)
        lines.append([name, *found, *[""] * (4 - len(found))])
    print(markdown(["call", "LSTM", "with backward", "GRU", "with backward"], lines))
    print(f"\n{rnn_table()}")


if __name__ == "__main__":
    main()
