"""Times `MinGRU`, `LRU` and `scan` beside their baselines, on one CPU thread.

    python -m benchmarks.scan --out benchmarks/results/cpu-scan.json

Each call is a forward and a backward pass in float32, at I = H = 128. The arms take turns, and each
is timed by the process's CPU time. A ratio is the median of the rounds' ratios.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import fastrnn
from benchmarks import machine, saved
from benchmarks.tables import Row, markdown
from fastrnn._bench.workloads import DONE_RATE
from fastrnn._ops.verify import worst_error

SHAPES = [(32, 256), (512, 16)]  # T and B
WIDTH = 128
Arm = Callable[[], list[Tensor]]


def ours(a: Tensor, b: Tensor, done: Tensor) -> Tensor:
    return fastrnn.functional.scan(a, b, done=done)[0]


def loop(a: Tensor, b: Tensor, done: Tensor) -> Tensor:
    """Takes one op for each step. It resets by zeros in `a`, so a NaN would pass on."""
    kept = ~done.roll(1, 0).unsqueeze(-1)
    h, states = torch.zeros_like(b[0]), []
    for factor, term in zip((a * kept).unbind(), b.unbind(), strict=True):
        states.append(h := torch.addcmul(term, factor, h))
    return torch.stack(states)


def where_loop(a: Tensor, b: Tensor, done: Tensor) -> Tensor:
    """Resets as `scan` does, by selecting at each step, which keeps a NaN in its episode."""
    h, states = torch.zeros_like(b[0]), []
    for factor, term, ended in zip(a.unbind(), b.unbind(), done.unsqueeze(-1), strict=True):
        states.append(h := torch.addcmul(term, factor, h))
        h = torch.where(ended, 0, h)
    return torch.stack(states)


def log_space(a: Tensor, b: Tensor, done: Tensor) -> Tensor:
    """Takes two cumulative sums and no loop. It needs positive numbers, and does not reset."""
    decay = a.log().cumsum(0)
    return (decay + (b.log() - decay).logcumsumexp(0)).exp()


def layer_arms(steps: int, rows: int, width: int) -> dict[str, Arm]:
    x, grad = torch.randn(2, steps, rows, width)
    x, done = x.requires_grad_(), torch.rand(steps, rows) < DONE_RATE

    def arm(layer: torch.nn.Module) -> Arm:
        leaves = [x, *layer.parameters()]
        return lambda: list(torch.autograd.grad(layer(x, done=done)[0], leaves, grad))

    kinds = fastrnn.GRU, fastrnn.LSTM, fastrnn.MinGRU, fastrnn.LRU
    return {kind.__name__: arm(kind(width, width)) for kind in kinds}


def scan_arms(steps: int, rows: int, width: int) -> tuple[dict[str, Arm], dict[str, float]]:
    """Returns the arms, and each one's error against a loop in float64."""
    a, b, grad = (torch.rand(steps, rows, width) * 0.98 + 0.01 for _ in range(3))
    done = torch.rand(steps, rows) < DONE_RATE

    def arm(function: Callable[..., Tensor], mask: Tensor, dtype: torch.dtype) -> Arm:
        leaves, incoming = [x.to(dtype).detach().requires_grad_() for x in (a, b)], grad.to(dtype)

        def call() -> list[Tensor]:
            out = function(*leaves, mask)
            return [out.detach(), *torch.autograd.grad(out, leaves, incoming)]

        return call

    arms, errors = {}, {}
    functions = {"scan": ours, "loop": loop, "where_loop": where_loop, "log_space": log_space}
    for name, function in functions.items():
        mask = done & (function is not log_space)
        arms[name] = arm(function, mask, torch.float32)
        errors[name] = worst_error(arms[name](), arm(loop, mask, torch.float64)())
    # The scan reads five arrays and writes three. Four copies move as many bytes.
    pairs = torch.rand(4, 2, steps, rows, width)
    return arms | {"copy": lambda: [to.copy_(source) for to, source in pairs]}, errors


def race(arms: dict[str, Arm], baseline: str, rounds: int) -> dict[str, Row]:
    """Returns each arm's median time, and its speed over the baseline with the quartiles."""
    times: dict[str, list[float]] = {name: [] for name in arms}
    for _ in range(rounds):
        for name, arm in arms.items():
            arm()  # so that each is timed in the caches and the heap that it leaves itself
            start = time.process_time()
            arm()
            times[name].append(time.process_time() - start)
    found = {}
    for name, own in times.items():
        ratios = [theirs / mine for theirs, mine in zip(times[baseline], own, strict=True)]
        low, speed, high = (round(each, 2) for each in statistics.quantiles(ratios, n=4))
        milliseconds = round(1e3 * statistics.median(own), 3)
        found[name] = {
            "ms": milliseconds,
            "over": baseline,
            "speed": speed,
            "quartiles": [low, high],
        }
    return found


def measure(steps: int, rows: int, width: int, rounds: int) -> list[Row]:
    torch.manual_seed(0)
    arms, errors = scan_arms(steps, rows, width)
    scans = race(arms, "loop", rounds)
    for name, error in errors.items():
        scans[name]["error"] = float(f"{error:.1e}")
    scans["scan"]["share_of_copy"] = round(scans["copy"]["ms"] / scans["scan"]["ms"], 2)
    found = race(layer_arms(steps, rows, width), "GRU", rounds) | scans
    return [{"steps": steps, "rows": rows, "arm": name, **row} for name, row in found.items()]


def table(rows: list[Row]) -> str:
    lines = [
        [
            f"T={row['steps']}, B={row['rows']}",
            row["arm"],
            f"{row['ms']:.2f}",
            f"{row['speed']:.2f}x {row['over']}",
            "{:.2f} to {:.2f}".format(*row["quartiles"]),
            f"{row['error']:.0e}" if "error" in row else "",
            f"{row['share_of_copy']:.0%}" if "share_of_copy" in row else "",
        ]
        for row in rows
    ]
    return markdown(["", "", "ms", "speed", "quartiles", "error", "of a copy's bandwidth"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = [row for shape in SHAPES for row in measure(*shape, WIDTH, options.rounds)]
    print(table(rows))
    if options.out:
        results = {"machine": machine.describe("cpu", sys.path), "scans": rows}
        options.out.write_text(saved.dumps(results))


if __name__ == "__main__":
    main()
