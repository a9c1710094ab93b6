// The arithmetic of each cell, on one vector of hidden units.
//
// A cell has four slots. The input's product with gate g is added into slot g, and the hidden
// state's into slot `hidden_slot(g)`. `carry` is the state that passes to the next step without a
// product: c in an LSTM, and h itself in a GRU.
//
//   forward:  slots hold the sums, and are left holding what backward needs. Returns h.
//   backward: slots hold what forward left, and are left holding the gradients of the sums.
//             `carry` is the one that entered the step; `grad_carry` moves back over it.
#pragma once

#include "cpu/simd.h"

namespace fastrnn::cpu {
namespace {

constexpr int kSlots = 4;
using Slots = Vec[kSlots];

struct Lstm {
  static constexpr int kGates = 4, kStates = 2;
  static constexpr int hidden_slot(int gate) { return gate; }

  static FASTRNN_INLINE Vec forward(Slots& slots, Vec& carry) {
    auto& [i, f, g, o] = slots;
    i = sigmoid(i), f = sigmoid(f), g = tanh(g), o = sigmoid(o);
    carry = f * carry + i * g;
    return o * tanh(carry);
  }

  static FASTRNN_INLINE void backward(Slots& slots, Vec carry, Vec grad_h, Vec& grad_carry) {
    const auto [i, f, g, o] = slots;
    const Vec squashed = tanh(f * carry + i * g);
    const Vec grad_c = grad_carry + grad_h * o * (1.0f - squashed * squashed);
    slots[0] = grad_c * g * i * (1.0f - i);
    slots[1] = grad_c * carry * f * (1.0f - f);
    slots[2] = grad_c * i * (1.0f - g * g);
    slots[3] = grad_h * squashed * o * (1.0f - o);
    grad_carry = grad_c * f;
  }
};

struct Gru {
  static constexpr int kGates = 3, kStates = 1;
  // The reset gate scales only the hidden state's half of the candidate, so that half is apart.
  static constexpr int hidden_slot(int gate) { return gate == 2 ? 3 : gate; }

  static FASTRNN_INLINE Vec forward(Slots& slots, Vec& carry) {
    auto& [r, z, n, n_hidden] = slots;
    r = sigmoid(r), z = sigmoid(z), n = tanh(n + r * n_hidden);
    return carry = n + z * (carry - n);
  }

  static FASTRNN_INLINE void backward(Slots& slots, Vec carry, Vec grad_h, Vec& grad_carry) {
    const auto [r, z, n, n_hidden] = slots;
    grad_h += grad_carry;
    const Vec grad_n = grad_h * (1.0f - z) * (1.0f - n * n);
    slots[0] = grad_n * n_hidden * r * (1.0f - r);
    slots[1] = grad_h * (carry - n) * z * (1.0f - z);
    slots[2] = grad_n;
    slots[3] = grad_n * r;
    grad_carry = grad_h * z;
  }
};

}  // namespace
}  // namespace fastrnn::cpu
