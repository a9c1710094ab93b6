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
  // With the intrinsic, GCC moves a tile's sums among its sixteen registers and spills some.
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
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

// One stage of a transposition. Runs of four lanes or more trade places between `a` and `b`. Within
// those the two are zipped, which every instruction set does in one instruction.
template <int kRun, int... kLane>
FASTRNN_INLINE void trade_runs(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
  const Vec x = a, y = b;
  if constexpr (kRun >= 4) {
    a = Vec{(kLane & kRun ? y[kLane ^ kRun] : x[kLane])...};
    b = Vec{(kLane & kRun ? y[kLane] : x[kLane ^ kRun])...};
  } else {
    a = Vec{(kLane % 2 ? y : x)[kLane / 4 * 4 + kLane % 4 / 2]...};
    b = Vec{(kLane % 2 ? y : x)[kLane / 4 * 4 + kLane % 4 / 2 + 2]...};
  }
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

// The same for a square in memory, whose rows are `stride` apart.
template <class Use>
FASTRNN_INLINE void transpose(const float* corner, Index stride, const Use& use) {
  Vec square[kLanes];
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm("" : "+r"(corner));  // or GCC keeps a pointer for each row, and runs out of registers
  // Loading by halves does the first stage, and leaves only half a square in registers at a time.
  auto halves = [&](int row, int column) FASTRNN_INLINE_LAMBDA {
    const float* low = corner + row * stride + column;
    return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(low)),
                                _mm_loadu_ps(low + 4 * stride), 1);
  };
  FASTRNN_UNROLL for (int row = 0; row < 4; ++row) square[row] = halves(row, 0);
  transpose<2, 0>(square, use);
  FASTRNN_UNROLL for (int row = 0; row < 4; ++row) square[4 + row] = halves(row, 4);
  transpose<2, 4>(square, use);
#else
  FASTRNN_UNROLL for (int row = 0; row < kLanes; ++row) square[row] = load(corner + row * stride);
  transpose(square, use);
#endif
}

}  // namespace
}  // namespace fastrnn::cpu
