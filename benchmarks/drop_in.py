"""Our layers beside torch's where there is no mask: `python -m benchmarks.drop_in`.

Prints our time over torch's as a table. It is one thread's CPU time, which a busy machine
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

STEPS, ROWS, INPUTS, HIDDEN = 16, 64, 32, 128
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


def ratio(cell: str, backward: bool, packed: bool = False, **options: Any) -> float:
    x: Any = torch.randn(STEPS, ROWS, INPUTS, dtype=options.get("dtype"))
    if packed:
        x = pack_sequence([x[: STEPS - row // 8, row] for row in range(ROWS)])
    layers = [getattr(package, cell)(INPUTS, HIDDEN, **options) for package in (fastrnn, torch.nn)]
    turns = [[cpu_seconds(layer, x, backward) for layer in layers] for _ in range(TURNS)]
    return statistics.median(ours / theirs for ours, theirs in turns)


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "LSTM with projections")
    lines = []
    for name, options in CASES.items():
        cells = ["LSTM"] if "proj_size" in options else ["LSTM", "GRU"]
        found = [ratio(cell, back, **options) for cell in cells for back in (False, True)]
        lines.append([name, *(f"{figure:.2f}" for figure in found), *[""] * (4 - len(found))])
    print(markdown(["call", "LSTM", "with backward", "GRU", "with backward"], lines))


if __name__ == "__main__":
    main()
