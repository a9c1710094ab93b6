// Dtypes, products and activations. FASTRNN_PRECISION chooses among them.
#pragma once

#include "cells.h"
#include "cuda/kernels/ptx.cuh"

namespace fastrnn::cuda {

using Index = long long;

constexpr int ceil_div(int a, int b) { return a / b + (a % b != 0); }

template <bool kFirst, class First, class Second>
struct Choose {
  using Type = First;
};
template <class First, class Second>
struct Choose<false, First, Second> {
  using Type = Second;
};

// Values that one instruction loads or stores.
template <class Value, int kCount>
struct alignas(kCount * sizeof(Value)) Vector {
  Value values[kCount];

  static FASTRNN_INLINE Vector at(const Value* first) {
    return *reinterpret_cast<const Vector*>(first);
  }
};

template <int kCount>
using Floats = Vector<float, kCount>;

constexpr Word kTf32Bits = ~0u << 13;
constexpr float kLargest = 0x1.fffffep127f;

// A precision has a `Stored` type, which converts to and from float, and `multiply`. Every route
// puts every operand of a product through `round`, so that a rollout step and a training pass agree
// whichever routes they take.
struct Tf32 {
  using Stored = float;
  // To nearest, since tensor cores would truncate, which biases every product. This takes an
  // instruction less than `cvt.rna`, and keeps Inf and NaN as well.
  static FASTRNN_INLINE float round(float x) {
    const float signed_power = __uint_as_float(__float_as_uint(x) & ~0u << 23);
    return __uint_as_float(__float_as_uint(x + signed_power * 0x1p-11f) & kTf32Bits);
  }
  static FASTRNN_INLINE void multiply(float (&sums)[4], const Word (&a)[4], const Word (&b)[2]) {
    mma_tf32(sums, a, b);
  }
};

// True float32 on tensor cores: each operand is a sum of two tf32s, and three products matter.
struct Float32 {
  using Stored = float;
  static FASTRNN_INLINE float round(float x) { return x; }

  static FASTRNN_INLINE void multiply(float (&sums)[4], const Word (&a)[4], const Word (&b)[2]) {
    Word a_high[4], a_low[4], b_high[2], b_low[2];
    FASTRNN_UNROLL for (int i = 0; i < 4; ++i) split(a[i], a_high[i], a_low[i]);
    FASTRNN_UNROLL for (int i = 0; i < 2; ++i) split(b[i], b_high[i], b_low[i]);
    mma_tf32(sums, a_low, b_high);
    mma_tf32(sums, a_high, b_low);
    mma_tf32(sums, a_high, b_high);
  }

  static FASTRNN_INLINE void split(Word word, Word& high, Word& low) {
    // Pinned, or a resident weight would keep both its parts in registers for the whole time loop.
    const float whole = pinned(__uint_as_float(word));
    // An infinity goes whole into `low`, which never meets the other's `low`, where inf * 0 is NaN.
    high = __float_as_uint(fabsf(whole) <= kLargest ? whole : 0.0f) & kTf32Bits;
    low = __float_as_uint(whole - __uint_as_float(high));
  }
};

template <class>
constexpr bool kIsTrueFloat32 = false;
template <>
constexpr bool kIsTrueFloat32<Float32> = true;

struct Float16 {
  struct Stored {
    unsigned short bits;
    Stored() = default;
    FASTRNN_INLINE Stored(float x) : bits(round_to_float16(x)) {}
    FASTRNN_INLINE operator float() const { return widen_float16(bits); }
  };
  static FASTRNN_INLINE Stored round(Stored x) { return x; }
  static FASTRNN_INLINE void multiply(float (&sums)[4], const Word (&a)[4], const Word (&b)[2]) {
    mma_float16(sums, a, b);
  }
};

struct Bfloat16 {
  struct Stored {
    unsigned short bits;
    Stored() = default;
    FASTRNN_INLINE Stored(float x) : bits(round_to_bfloat16(x)) {}
    FASTRNN_INLINE operator float() const { return __uint_as_float(Word{bits} << 16); }
  };
  static FASTRNN_INLINE Stored round(Stored x) { return x; }
  static FASTRNN_INLINE void multiply(float (&sums)[4], const Word (&a)[4], const Word (&b)[2]) {
    mma_bfloat16(sums, a, b);
  }
};

struct Math {
  using Value = float;
  static constexpr float kLog2E = 1.44269504f;

  static FASTRNN_INLINE float sigmoid(float x) {
    return fast_reciprocal(1.0f + fast_exp2(-kLog2E * x));
  }

  static FASTRNN_INLINE float tanh(float x) {
    const float far = 2.0f * fast_reciprocal(1.0f + fast_exp2(-2.0f * kLog2E * x)) - 1.0f;
    // Near 0 that difference cancels. Below 1/8, Taylor's series to x^5 is within 3e-7.
    const float x2 = x * x;
    const float near = x + x * x2 * (-1.0f / 3 + x2 * (2.0f / 15));
    return x2 < 1.0f / 64 ? near : far;
  }

  static FASTRNN_INLINE float threshold(float x, float value) { return x <= 0.0f ? 0.0f : value; }
};

using Precision = FASTRNN_PRECISION;
using Stored = Precision::Stored;

// One `mma` multiplies 16 lines of one operand by 8 of the other.
constexpr int kWarp = 32, kMmaWide = 16, kMmaNarrow = 8;

// A lane's place in the layouts of ptx.cuh. Signed, so that a constant added to an index becomes
// a constant added to its address, and costs no register.
FASTRNN_INLINE int thread() { return threadIdx.x; }
FASTRNN_INLINE int warp() { return threadIdx.x / kWarp; }
FASTRNN_INLINE int lane() { return threadIdx.x % kWarp; }
FASTRNN_INLINE int lane_g() { return threadIdx.x % kWarp / 4; }
FASTRNN_INLINE int lane_t() { return threadIdx.x % 4; }

// Products walk along their depth a slab at a time: four pieces, which take two `mma`s. Within a
// slab any order of the depth will do, if both operands agree on it.
constexpr int kPerPiece = sizeof(Piece) / sizeof(Stored), kPerSlab = 4 * kPerPiece;

// A lane's part of a slab of 16 lines: the operand `a` of each `mma`.
struct WideSlab {
  Piece halves[2];

  // From piece t of the lines g and g + 8.
  static FASTRNN_INLINE WideSlab of_lines(const Piece& upper, const Piece& lower) {
    const Word *a = upper.words, *b = lower.words;
    return {{{a[0], b[0], a[1], b[1]}, {a[2], b[2], a[3], b[3]}}};
  }
};

FASTRNN_INLINE void multiply_slab(float (&sums)[4], const WideSlab& wide, const Piece& narrow) {
  FASTRNN_UNROLL for (int i = 0; i < 2; ++i) {
    Precision::multiply(sums, wide.halves[i].words, {narrow.words[2 * i], narrow.words[2 * i + 1]});
  }
}

FASTRNN_INLINE Word bits_of(float x) { return __float_as_uint(x); }
template <class Half>
FASTRNN_INLINE Word bits_of(Half x) {
  return x.bits;
}

FASTRNN_INLINE Stored rounded(Stored x) { return Precision::round(x); }

FASTRNN_INLINE Piece rounded(Piece piece) {
  FASTRNN_UNROLL for (Word& word : piece.words) {
    if (sizeof(Stored) == sizeof(Word)) word = bits_of(rounded(Stored(__uint_as_float(word))));
  }
  return piece;
}

// Sets element `i` of a piece, which must be zero.
FASTRNN_INLINE void insert(Piece& piece, int i, Stored value) {
  constexpr int kPerWord = kPerPiece / 4;
  piece.words[i / kPerWord] |= bits_of(value) << i % kPerWord * 16;
}

// A piece of an operand from an array of any alignment: `count` values, `stride` apart from `first`
// on, rounded, and then zeros.
FASTRNN_INLINE Piece gather(const Stored* array, Index first, int count, int stride = 1) {
  Piece piece{};
  FASTRNN_UNROLL for (int i = 0; i < kPerPiece; ++i) {
    Stored value{};
    load_if(i < count, value, array + first + i * stride);
    insert(piece, i, rounded(value));
  }
  return piece;
}

// A packed array, from an element that begins a piece.
FASTRNN_INLINE Piece* pieces(Stored* packed) { return reinterpret_cast<Piece*>(packed); }

}  // namespace fastrnn::cuda
