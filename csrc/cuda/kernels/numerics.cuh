// Dtypes, products and activations. FASTRNN_PRECISION and FASTRNN_CELL choose among them.
#pragma once

#include "cells.h"
#include "cuda/kernels/problem.h"
#include "cuda/kernels/ptx.cuh"

namespace fastrnn::cuda {

constexpr Word kTf32Bits = ~0u << 13;

// A precision has a `Stored` type, which converts to and from float, and `multiply`, whose operands
// have been through `ready`.
struct Tf32 {
  using Stored = float;
  static FASTRNN_INLINE Word ready(Word word) { return round_to_tf32(__uint_as_float(word)); }
  static constexpr auto multiply = mma_tf32;
};

// True float32 on tensor cores: each operand is a sum of two tf32s, and three products matter.
struct Float32 {
  using Stored = float;
  static FASTRNN_INLINE Word ready(Word word) { return word; }

  static FASTRNN_INLINE void multiply(float (&sums)[4], const Word (&a)[4], const Word (&b)[2]) {
    Word a_high[4], a_low[4], b_high[2], b_low[2];
    FASTRNN_UNROLL for (int i = 0; i < 4; ++i) split(a[i], a_high[i], a_low[i]);
    FASTRNN_UNROLL for (int i = 0; i < 2; ++i) split(b[i], b_high[i], b_low[i]);
    mma_tf32(sums, a_low, b_high);
    mma_tf32(sums, a_high, b_low);
    mma_tf32(sums, a_high, b_high);
  }

  static FASTRNN_INLINE void split(Word word, Word& high, Word& low) {
    high = word & kTf32Bits;
    low = __float_as_uint(__uint_as_float(word) - __uint_as_float(high));
  }
};

template <class>
constexpr bool kIsTrueFloat32 = false;
template <>
constexpr bool kIsTrueFloat32<Float32> = true;

struct Float16 {
  struct Stored {
    unsigned short bits;
    FASTRNN_INLINE Stored(float x) : bits(round_to_float16(x)) {}
    FASTRNN_INLINE operator float() const { return widen_float16(bits); }
  };
  static FASTRNN_INLINE Word ready(Word word) { return word; }
  static constexpr auto multiply = mma_float16;
};

struct Bfloat16 {
  struct Stored {
    unsigned short bits;
    FASTRNN_INLINE Stored(float x) : bits(round_to_bfloat16(x)) {}
    FASTRNN_INLINE operator float() const { return __uint_as_float(Word{bits} << 16); }
  };
  static FASTRNN_INLINE Word ready(Word word) { return word; }
  static constexpr auto multiply = mma_bfloat16;
};

struct Math {
  using Value = float;
  static constexpr float kLog2E = 1.44269504f;

  static FASTRNN_INLINE float sigmoid(float x) {
    return fast_reciprocal(1.0f + fast_exp2(-kLog2E * x));
  }

  static FASTRNN_INLINE float tanh(float x) {
    const float far = 2.0f * sigmoid(2.0f * x) - 1.0f;
    // Near 0 that difference cancels. Below 1/4, Taylor's series to x^7 is within 4e-7.
    const float x2 = x * x;
    const float near = x + x * x2 * (-1.0f / 3 + x2 * (2.0f / 15 - x2 * (17.0f / 315)));
    return x2 < 1.0f / 16 ? near : far;
  }
};

using Precision = FASTRNN_PRECISION;
using Stored = Precision::Stored;
using Cell = FASTRNN_CELL<Math>;
constexpr int kGates = Cell::kGates;
constexpr bool kHasC = Cell::kStates == 2;

// A lane's place in the layouts of ptx.cuh. Signed, so that a constant added to an index becomes
// a constant added to its address, and costs no register.
FASTRNN_INLINE int warp() { return threadIdx.x / kWarp; }
FASTRNN_INLINE int lane_g() { return threadIdx.x % kWarp / 4; }
FASTRNN_INLINE int lane_t() { return threadIdx.x % 4; }

// Products walk along their depth a slab at a time: four pieces, one for each lane of a quad. That
// is not the order in which `mma` numbers the depth, but both operands agree on it.
constexpr int kPerPiece = sizeof(Piece) / sizeof(Stored), kPerSlab = 4 * kPerPiece;

// `upper` and `lower` are this lane's pieces of the units g and g + 8, and `row` that of row g.
FASTRNN_INLINE void multiply_slab(float (&sums)[4], const Piece& upper, const Piece& lower,
                                  const Piece& row) {
  // Tensor cores truncate as they add, which true float32 would feel over a long sum.
  float apart[4] = {};
  FASTRNN_UNROLL for (int i = 0; i < 4; i += 2) {
    Precision::multiply(kIsTrueFloat32<Precision> ? apart : sums,
                        {upper.words[i], lower.words[i], upper.words[i + 1], lower.words[i + 1]},
                        {row.words[i], row.words[i + 1]});
  }
  FASTRNN_UNROLL for (int i = 0; i < 4 && kIsTrueFloat32<Precision>; ++i) sums[i] += apart[i];
}

FASTRNN_INLINE Piece ready(Piece piece) {
  FASTRNN_UNROLL for (Word& word : piece.words) word = Precision::ready(word);
  return piece;
}

// One row of an operand in global memory. It reads as zeros past its depth, which may be 0.
struct Line {
  const Stored* data;
  int depth;

  // Whether the piece at `k` can move in one instruction.
  FASTRNN_INLINE bool is_whole(int k) const {
    return k + kPerPiece <= depth && reinterpret_cast<Index>(data) % sizeof(Piece) == 0;
  }

  FASTRNN_INLINE const Piece* whole(int k) const {
    return reinterpret_cast<const Piece*>(data + k);
  }

  FASTRNN_INLINE Piece gather(int k) const {
    constexpr int kPerWord = kPerPiece / 4;
    Piece piece{};
    FASTRNN_UNROLL for (int i = 0; i < kPerPiece; ++i) {
      if (k + i < depth) piece.words[i / kPerWord] |= bits_of(data[k + i]) << i % kPerWord * 16;
    }
    return piece;
  }

  static FASTRNN_INLINE Word bits_of(float x) { return __float_as_uint(x); }
  template <class Half>
  static FASTRNN_INLINE Word bits_of(Half x) {
    return x.bits;
  }
};

}  // namespace fastrnn::cuda
