// Several vectors that go through the same arithmetic side by side, and the activations on them.
//
// A cell is one long chain of dependent operations, longer than a core looks ahead. Interleaving a
// few chains keeps its multipliers busy.
#pragma once

#include "cpu/matrix.h"
#include "cpu/simd.h"

namespace fastrnn::cpu {
namespace {

template <int kCount>
struct Bundle {
  Vec parts[kCount];

  Bundle() = default;
  FASTRNN_INLINE explicit Bundle(Vec only) : parts{only} {}
  FASTRNN_INLINE Bundle(float x) {
    FASTRNN_UNROLL for (int i = 0; i < kCount; ++i) parts[i] = splat(x);
  }

  // Only the last vector may be cut short by `floats`.
  static FASTRNN_INLINE Bundle load(const float* from, Index floats = kCount * kLanes) {
    constexpr Index kLast = (kCount - 1) * kLanes;
    Bundle b;
    FASTRNN_UNROLL for (int i = 0; i < kCount - 1; ++i) b.parts[i] = cpu::load(from + i * kLanes);
    b.parts[kCount - 1] = floats >= kLast + kLanes ? cpu::load(from + kLast)
                                                   : cpu::load(from + kLast, floats - kLast);
    return b;
  }

  FASTRNN_INLINE void store(float* to, Index floats = kCount * kLanes) const {
    constexpr Index kLast = (kCount - 1) * kLanes;
    FASTRNN_UNROLL for (int i = 0; i < kCount - 1; ++i) cpu::store(to + i * kLanes, parts[i]);
    floats >= kLast + kLanes ? cpu::store(to + kLast, parts[kCount - 1])
                             : cpu::store(to + kLast, parts[kCount - 1], floats - kLast);
  }

#define FASTRNN_OPERATOR(op)                                                               \
  friend FASTRNN_INLINE Bundle operator op(Bundle a, Bundle b) {                           \
    FASTRNN_UNROLL for (int i = 0; i < kCount; ++i) a.parts[i] = a.parts[i] op b.parts[i]; \
    return a;                                                                              \
  }
  FASTRNN_OPERATOR(+);
  FASTRNN_OPERATOR(-);
  FASTRNN_OPERATOR(*);
  FASTRNN_OPERATOR(/);
#undef FASTRNN_OPERATOR

  FASTRNN_INLINE void operator+=(Bundle b) { *this = *this + b; }

  FASTRNN_INLINE void add_product(float a, Bundle b) {
    FASTRNN_UNROLL for (int i = 0; i < kCount; ++i) {
      parts[i] = multiply_add(splat(a), b.parts[i], parts[i]);
    }
  }
};

// Calls `work(Bundle(), unit)` for bundles that cover `units`, the widest first.
template <int kCount = 2, class Work>
FASTRNN_INLINE void for_each_bundle(Range units, const Work& work) {
  for (; units.size() > (kCount - 1) * kLanes; units.begin += kCount * kLanes) {
    work(Bundle<kCount>(), units.begin);
  }
  if constexpr (kCount > 1) for_each_bundle<kCount / 2>(units, work);
}

template <class Values>
struct Math {
  using Value = Values;

  static FASTRNN_INLINE Value sigmoid(Value x) { return 1.0f / (expm1<-1>(x) + 2.0f); }

  static FASTRNN_INLINE Value tanh(Value x) {
    const Value e = expm1<2>(x);
    return e / (e + 2.0f);
  }

 private:
  // e^(kFactor x) - 1, accurate for small x too. NaN stays NaN.
  template <int kFactor>
  static FASTRNN_INLINE Value expm1(Value x) {
    constexpr float kLimit = 87.0f / (kFactor < 0 ? -kFactor : kFactor);  // e^-87 is still normal
    constexpr float kScale = kFactor * 1.44269504f;                       // over ln 2
    constexpr float kRound = 12582912.0f + 127;  // a sum with it is whole, and a biased exponent
    FASTRNN_UNROLL for (Vec& part : x.parts) part = clamp(part, kLimit);

    // kScale x = n + f with |f| <= 1/2, where this polynomial is within 2e-8 of (2^f - 1) / f.
    Value power = x * kScale + kRound;
    const Value f = x * kScale - (power - kRound);
    Value series = (f * 1.53952526e-4f + 1.33907003e-3f) * f + 9.61826276e-3f;
    series = (((series * f + 5.5503577e-2f) * f + 0.240226492f) * f + 0.693147182f) * f;
    FASTRNN_UNROLL for (Vec& part : power.parts) part = (Vec)((Bits)part << 23);  // 2^n
    return power * series + (power - 1.0f);
  }
};

}  // namespace
}  // namespace fastrnn::cpu
