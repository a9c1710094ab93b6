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

// Calls `work(Bundle(), unit, floats)` for bundles that cover `units`, the widest first. Only the
// last may be cut short, so the others' `floats` is a constant.
template <int kCount = 2, class Work>
FASTRNN_INLINE void for_each_bundle(Range units, const Work& work) {
  constexpr Index kFloats = kCount * kLanes;
  for (; units.size() >= kFloats; units.begin += kFloats) {
    work(Bundle<kCount>(), units.begin, kFloats);
  }
  if (units.size() > kFloats - kLanes) {
    work(Bundle<kCount>(), units.begin, units.size());
  } else if constexpr (kCount > 1) {
    for_each_bundle<kCount / 2>(units, work);
  }
}

template <class Values>
struct Math {
  using Value = Values;

  static FASTRNN_INLINE Value sigmoid(Value x) {
    const auto [power, even, odd] = exp<-1>(x);
    const Value below = even - odd;
    return below / (power * (even + odd) + below);
  }

  static FASTRNN_INLINE Value tanh(Value x) {
    const auto [power, even, odd] = exp<2>(x);
    const Value below = even - odd;
    // (e^2x - 1) below, in a form that is accurate for small x too.
    const Value rise = (power - 1.0f) * below + (power + power) * odd;
    return rise / (below * 2.0f + rise);
  }

  // Zero where x <= 0, and `value` elsewhere.
  static FASTRNN_INLINE Value threshold(Value x, Value value) {
    const Vec* test = x.parts;
    FASTRNN_UNROLL for (Vec& part : value.parts) part = *test++ <= Vec{} ? Vec{} : part;
    return value;
  }

 private:
  // Stands for power (even + odd) / (even - odd). An activation divides anyway, so a ratio is free.
  struct Exponential {
    Value power, even, odd;
  };

  // e^(kFactor x). NaN stays NaN.
  template <int kFactor>
  static FASTRNN_INLINE Exponential exp(Value x) {
    constexpr float kLimit = 86.0f / (kFactor < 0 ? -kFactor : kFactor);  // no result overflows
    constexpr float kScale = kFactor * 1.44269504f;                       // over ln 2
    constexpr float kRound = 12582912.0f + 127;  // a sum with it is whole, and a biased exponent
    FASTRNN_UNROLL for (Vec& part : x.parts) part = clamp(part, kLimit);

    // kScale x = n + f with |f| <= 1/2, where `even` is within 2e-8 of f (2^f + 1) / (2^f - 1).
    Value power = x * kScale + kRound;
    const Value f = x * kScale - (power - kRound), square = f * f;
    const Value even = (square * -9.243e-4f + 0.11552502f) * square + 2.88539004f;
    FASTRNN_UNROLL for (Vec& part : power.parts) part = (Vec)((Bits)part << 23);  // 2^n
    return {power, even, f};
  }
};

}  // namespace
}  // namespace fastrnn::cpu
