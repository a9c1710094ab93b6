// Vectors of floats in GCC's portable notation, and what that notation cannot say.
#pragma once

#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cells.h"
#include "cpu/problem.h"

namespace fastrnn::cpu {
namespace {

// A matrix product keeps kTileRows x kTileVectors sums in registers, and needs a few more for
// its operands.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 8, kTileVectors = 2;  // of 32 registers
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6, kTileVectors = 2;  // of 16
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileRows = 5, kTileVectors = 4;  // of 32
#else
constexpr int kLanes = 4, kTileRows = 5, kTileVectors = 2;  // of 16, with no fused multiply-add
#endif

#define FASTRNN_INLINE_LAMBDA __attribute__((always_inline))
#define FASTRNN_UNROLL _Pragma("GCC unroll 16")

using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vec))));
// Not memcpy, which GCC takes for a copy of integers and sends through the stack.
typedef float Unaligned __attribute__((vector_size(sizeof(Vec)), aligned(1), may_alias));

FASTRNN_INLINE Vec splat(float x) { return x - Vec{}; }

FASTRNN_INLINE Vec load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }

FASTRNN_INLINE void store(float* to, Vec v) { *reinterpret_cast<Unaligned*>(to) = v; }

// The first `count` lanes, from 1 to all of them. The others load as zero, and touch no memory.
// GCC's AddressSanitizer cannot see a masked access, so it gets the loops.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
FASTRNN_INLINE __mmask16 first_lanes(Index count) { return (1u << count) - 1; }

FASTRNN_INLINE Vec load(const float* from, Index count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}

FASTRNN_INLINE void store(float* to, Vec v, Index count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), v);
}
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
FASTRNN_INLINE __m256i first_lanes(Index count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

FASTRNN_INLINE Vec load(const float* from, Index count) {
  return _mm256_maskload_ps(from, first_lanes(count));
}

FASTRNN_INLINE void store(float* to, Vec v, Index count) {
  count == kLanes ? store(to, v) : _mm256_maskstore_ps(to, first_lanes(count), v);  // slow on AMD
}
#else
FASTRNN_INLINE Vec load(const float* from, Index count) {
  if (count == kLanes) return load(from);
  Vec v{};
  for (Index i = 0; i < count; ++i) v[i] = from[i];
  return v;
}

FASTRNN_INLINE void store(float* to, Vec v, Index count) {
  if (count == kLanes) return store(to, v);
  for (Index i = 0; i < count; ++i) to[i] = v[i];
}
#endif

// Fused in every loop or in none, so that all products round alike. Left to itself, GCC may unfuse
// a lone chain of them.
FASTRNN_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// To within `limit` of zero. NaN stays NaN.
FASTRNN_INLINE Vec clamp(Vec x, float limit) {
  // GCC would compare and blend, which takes twice as long.
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(-1, splat(-limit), _mm512_maskz_min_ps(-1, splat(limit), x));
#elif defined(__AVX2__)
  return _mm256_max_ps(splat(-limit), _mm256_min_ps(splat(limit), x));
#else
  x = splat(limit) < x ? splat(limit) : x;
  return splat(-limit) > x ? splat(-limit) : x;
#endif
}

// Trades the odd runs of `kRun` lanes in `a` for the even runs in `b`.
template <int kRun, int... kLane>
FASTRNN_INLINE void trade_runs(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
  const Vec x = a, y = b;
  a = Vec{(kLane & kRun ? y[kLane ^ kRun] : x[kLane])...};
  b = Vec{(kLane & kRun ? y[kLane] : x[kLane ^ kRun])...};
}

// Calls `use(i, column)` with each column of `square` in turn, as soon as it is ready.
template <int kRun = kLanes / 2, int kFirst = 0, class Use>
FASTRNN_INLINE void transpose(Vec (&square)[kLanes], const Use& use) {
  if constexpr (kRun == 0) {
    use(kFirst, square[kFirst]);
  } else {
    FASTRNN_UNROLL for (int i = kFirst; i < kFirst + kRun; ++i) {
      trade_runs<kRun>(square[i], square[i + kRun], std::make_integer_sequence<int, kLanes>());
    }
    transpose<kRun / 2, kFirst>(square, use);
    transpose<kRun / 2, kFirst + kRun>(square, use);
  }
}

}  // namespace
}  // namespace fastrnn::cpu
