// The arithmetic of each scan, for the CPU and for CUDA. `fastrnn/_kernels/scan/contract.py` lists
// them, and `Math` is as in cells.h.
//
// A scan is built from one step's `a` and `b`. The kernel then computes h = decay * before + drive,
// where `before` is the state that enters the step. Going backward, it computes the gradient of h
// as `grad_state(grad_out)` plus conj(decay) times that of the next step's h.
//
//   output:   returns the step's output.
//   backward: fills the gradients of `a`, and returns that of `b`.
#pragma once

#include "cells.h"

namespace fastrnn {

// h = a * before + b, for a `Value` that is real or complex.
template <class Math>
struct Scan {
  using Value = typename Math::Value;
  static constexpr int kCoefficients = 1;  // the values of `a` for one unit
  static constexpr bool kComplex = false;  // `Math` must have a complex `Value`
  static constexpr bool kFixed = false;    // every step and row has the same `a`
  static constexpr bool kGated = false;    // the output is not h, and backward reads `b`

  Value decay, drive;

  Scan() = default;
  FASTRNN_INLINE Scan(const Value (&a)[1], Value b) : decay(a[0]), drive(b) {}

  FASTRNN_INLINE Value output(Value h) const { return h; }

  FASTRNN_INLINE Value grad_state(Value grad_out) const { return grad_out; }

  FASTRNN_INLINE Value backward(Value before, Value, Value grad_h, Value (&grad_a)[1]) const {
    grad_a[0] = Math::conj(before) * grad_h;
    return grad_h;
  }
};

template <class Math>
struct FixedScan : Scan<Math> {
  using Scan<Math>::Scan;
  static constexpr bool kFixed = true;
};

template <class Math>
struct ComplexScan : Scan<Math> {
  using Scan<Math>::Scan;
  static constexpr bool kComplex = true;
};

template <class Math>
struct FixedComplexScan : Scan<Math> {
  using Scan<Math>::Scan;
  static constexpr bool kComplex = true, kFixed = true;
};

// A MinGRU after its matrix product: `a` holds the sums u, z and p, and `b` is the input x.
template <class Math>
struct Mingru {
  using Value = typename Math::Value;
  static constexpr int kCoefficients = 3;
  static constexpr bool kComplex = false, kFixed = false, kGated = true;

  Value decay, drive, x, z, p, candidate, slope;

  Mingru() = default;
  FASTRNN_INLINE Mingru(const Value (&a)[3], Value b)
      : x(b), z(Math::sigmoid(a[1])), p(Math::sigmoid(a[2])) {
    // The candidate is sigmoid(u) below zero, and sigmoid(0) + u from there on.
    const Value u = a[0], minus_u = 0.0f - u, curve = Math::sigmoid(Math::threshold(minus_u, u));
    candidate = curve + Math::threshold(u, u);
    slope =
        Math::threshold(minus_u, curve * (1.0f - curve)) + (1.0f - Math::threshold(minus_u, 1.0f));
    decay = 1.0f - z, drive = z * candidate;
  }

  FASTRNN_INLINE Value output(Value h) const { return p * h + (1.0f - p) * x; }

  FASTRNN_INLINE Value grad_state(Value grad_out) const { return grad_out * p; }

  FASTRNN_INLINE Value backward(Value before, Value grad_out, Value grad_h,
                                Value (&grad_a)[3]) const {
    const Value h = decay * before + drive, grad_x = grad_out * (1.0f - p);
    grad_a[0] = grad_h * z * slope;
    grad_a[1] = grad_h * (candidate - before) * z * decay;
    grad_a[2] = grad_x * (h - x) * p;
    return grad_x;
  }
};

}  // namespace fastrnn
