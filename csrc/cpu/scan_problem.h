// What the CPU scan kernels are asked to compute: h[t] = a[t] * h[t - 1] + b[t], with resets.
//
// T steps, B rows, and W numbers in a row's state. A complex unit is two numbers, side by side.
// Every array is contiguous and may be unaligned. No output overlaps another array.
#pragma once

#include "cpu/problem.h"

namespace fastrnn::cpu {

// In the order of `SCANS` in fastrnn/_kernels/scan/contract.py.
enum class ScanKind { kScan, kFixedScan, kComplexScan, kFixedComplexScan, kMingru, kMingruLayer };

// A whole MinGRU layer is all float32. Its `a` and `grad_a` are the weights, [3 * W, W], and in its
// `states` the sums follow every h, as [T, B, 3 * W] *.
struct ScanLayer {
  ScanKind kind;
  Format format;  // of the arrays whose pointers are void
  Index steps, rows, width;
  bool batch_first;      // arrays marked * are [B, T, ...] instead
  const void* a;         // [T, B, coefficients * W] *; in a fixed scan, float32 [W]
  const void* b;         // [T, B, W] *
  const float* h0;       // [B, W]
  void* states;          // [T, B, W] *: every h. A gated scan's is float32, or null to save none
  std::uint8_t* closed;  // [T + 1, B]: the boundaries that no state crosses; null to save none
};

struct ScanForward : ScanLayer {
  const std::uint8_t *done, *reset;  // [T, B] *, or null
  void* out;                         // [T, B, W] *; the same array as `states` unless gated
  float* h_n;                        // [B, W]
};

struct ScanBackward : ScanLayer {
  const void* grad_out;   // [T, B, W] *
  const float* grad_h_n;  // [B, W], or null for zeros
  void* grad_a;           // as `a`; in a fixed scan, float32 [B, W] with each row's sum
  void* grad_b;           // [T, B, W] *
  float* grad_h0;         // [B, W]
};

}  // namespace fastrnn::cpu
