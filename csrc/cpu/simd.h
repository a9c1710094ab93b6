// Vectors of floats in GCC's portable notation, and the activations on them.
#pragma once

#include "cells.h"
#include "cpu/problem.h"

namespace fastrnn::cpu {
namespace {

// A matrix product keeps kTileRows x kTileVectors sums in registers, and needs a few more for
// its operands. FASTRNN_WIDE gives any processor the geometry of AVX-512, to test it.
#if defined(__AVX512F__) || defined(FASTRNN_WIDE)
constexpr int kLanes = 16, kTileRows = 8, kTileVectors = 2;  // of 32 registers
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6, kTileVectors = 2;  // of 16
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileRows = 5, kTileVectors = 4;  // of 32
#else
constexpr int kLanes = 4, kTileRows = 5, kTileVectors = 2;  // of 16, with no fused multiply-add
#endif

#define FASTRNN_UNROLL _Pragma("GCC unroll 16")

using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vec))));

template <class V = Vec>
FASTRNN_INLINE V load(const float* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
FASTRNN_INLINE void store(float* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

FASTRNN_INLINE Vec splat(float x) { return x - Vec{}; }

using Quad = float __attribute__((vector_size(4 * sizeof(float))));

FASTRNN_INLINE float sum_lanes(Vec v) {
  Quad sum = {v[0], v[1], v[2], v[3]};
  FASTRNN_UNROLL for (int i = 4; i < kLanes; i += 4) sum +=
      Quad{v[i], v[i + 1], v[i + 2], v[i + 3]};
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// e^x - 1, to a few units in the last place for small x too. NaN stays NaN.
FASTRNN_INLINE Vec expm1(Vec x) {
  constexpr float kLimit = 87.0f;        // e^87 and its reciprocal are still normal floats
  constexpr float kRound = 12582912.0f;  // 1.5 * 2^23: a sum with it rounds to an integer
  constexpr float kLog2E = 1.44269504f;  // 1 / ln 2
  constexpr float kLn2High = 0.6875f;    // ln 2 in two parts, so that n * kLn2High is exact
  constexpr float kLn2Low = 5.64718056e-3f;
  x = splat(kLimit) < x ? splat(kLimit) : x;
  x = splat(-kLimit) > x ? splat(-kLimit) : x;

  // x = n ln 2 + r with |r| <= ln 2 / 2, where Taylor's series to r^7 is exact in float32.
  const Vec shifted = x * kLog2E + kRound;
  const Vec n = shifted - kRound;
  const Vec r = x - n * kLn2High - n * kLn2Low;
  const Vec r2 = r * r;
  const Vec tail = (r * (1.0f / 5040) + 1.0f / 720) * r2 + (r * (1.0f / 120) + 1.0f / 24);
  const Vec series = (tail * r2 + (r * (1.0f / 6) + 0.5f)) * r2 + r;
  const Vec scale = (Vec)(((Bits)shifted << 23) + (Bits)splat(1.0f));  // 2^n
  return scale * series + (scale - 1.0f);
}

struct Math {
  using Value = Vec;

  static FASTRNN_INLINE Vec sigmoid(Vec x) { return 1.0f / (expm1(-x) + 2.0f); }

  static FASTRNN_INLINE Vec tanh(Vec x) {
    const Vec e = expm1(x + x);
    return e / (e + 2.0f);
  }
};

}  // namespace
}  // namespace fastrnn::cpu
