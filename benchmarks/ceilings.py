"""The most arithmetic and traffic that the machine was seen to do, which set a call's floor."""

import concurrent.futures
import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from fastrnn._bench.meters import wall_seconds

# No library's product reaches the peak on every processor, but sums that never leave the registers
# do. Returns the floating-point operations that it did.
_MULTIPLY_ADDS = """
#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
typedef float Vec __attribute__((vector_size(BYTES)));
static volatile float one = 1;
extern "C" long multiply_adds(long count) {
  Vec sums[12], factor = Vec{} + one / 2, total{};
  _Pragma("GCC unroll 12") for (Vec& sum : sums) sum = Vec{} + one;
  for (long i = 0; i < count; ++i) {
    _Pragma("GCC unroll 12") for (Vec& sum : sums) sum = sum * factor + factor;
  }
  _Pragma("GCC unroll 12") for (Vec& sum : sums) total += sum;
  for (unsigned lane = 0; lane < sizeof total / 4; ++lane) one = total[lane] / 12;
  return count * 12 * 2 * (sizeof total / 4);
}
"""


def measure(device: str, precision: str) -> dict[str, float]:
    """On as many threads as torch has now."""
    source = torch.rand(1 << (28 if device == "cuda" else 25), device=device)
    target = torch.empty_like(source)
    return {
        "gflops": round((_product(precision) if device == "cuda" else _multiply_adds()) / 1e9, 1),
        "gb_a_second": round(
            _rate(2 * source.nbytes / 1e9, lambda: target.copy_(source), device), 1
        ),
    }


def _rate(amount: float, function: Callable[[], object], device: str) -> float:
    return amount / min(wall_seconds(function, device) for _ in range(15))


def _product(precision: str, size: int = 8192) -> float:
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    a, b = torch.randn(2, size, size, device="cuda", dtype=dtype)
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        return _rate(2 * size**3, lambda: a @ b, "cuda")
    finally:
        torch.set_float32_matmul_precision("highest")


def _multiply_adds(count: int = 10_000_000) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "peak.so")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-xc++"]
        subprocess.run(["c++", *flags, "-", "-o", path], input=_MULTIPLY_ADDS.encode(), check=True)
        loop = ctypes.CDLL(str(path)).multiply_adds
    loop.restype, loop.argtypes = ctypes.c_long, [ctypes.c_long]
    threads = torch.get_num_threads()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        return _rate(threads * loop(count), lambda: list(pool.map(loop, [count] * threads)), "cpu")
