// The arithmetic of each cell, for the CPU and for CUDA. `Math` has the activations, and their
// type `Value`: a vector of hidden units, or one. The constants are those of `fastrnn/_cells.py`.
//
// A slot holds one sum of one hidden unit. The input's product with gate g is added into slot g,
// and the hidden state's into slot `hidden_slot(g)`. `carry` is the state that passes to the next
// step without a product: c in an LSTM, and h itself in a GRU. Unless `kCarries`, it means nothing.
//
//   forward:  slots hold the sums, and are left holding what backward needs. Returns h.
//   backward: slots hold what forward left, and are left holding the gradients of the sums.
//             `carry` is the one that entered the step; `grad_carry` moves back over it.
#pragma once

#define FASTRNN_INLINE inline __attribute__((always_inline))

namespace fastrnn {

constexpr int kMostGates = 4;

template <class Math>
struct Lstm {
  using Value = typename Math::Value;
  static constexpr const char* kName = "lstm";
  static constexpr int kGates = 4, kSlots = 4, kStates = 2;
  static constexpr bool kCarries = true;
  static constexpr int hidden_slot(int gate) { return gate; }

  static FASTRNN_INLINE Value forward(Value (&slots)[kSlots], Value& carry) {
    auto& [i, f, g, o] = slots;
    i = Math::sigmoid(i), f = Math::sigmoid(f), g = Math::tanh(g), o = Math::sigmoid(o);
    carry = f * carry + i * g;
    return o * Math::tanh(carry);
  }

  static FASTRNN_INLINE void backward(Value (&slots)[kSlots], Value carry, Value grad_h,
                                      Value& grad_carry) {
    const auto [i, f, g, o] = slots;
    const Value squashed = Math::tanh(f * carry + i * g);
    const Value grad_c = grad_carry + grad_h * o * (1.0f - squashed * squashed);
    slots[0] = grad_c * g * i * (1.0f - i);
    slots[1] = grad_c * carry * f * (1.0f - f);
    slots[2] = grad_c * i * (1.0f - g * g);
    slots[3] = grad_h * squashed * o * (1.0f - o);
    grad_carry = grad_c * f;
  }
};

template <class Math>
struct Gru {
  using Value = typename Math::Value;
  static constexpr const char* kName = "gru";
  static constexpr int kGates = 3, kSlots = 4, kStates = 1;
  static constexpr bool kCarries = true;
  // The reset gate scales only the hidden state's half of the candidate, so that half is apart.
  static constexpr int hidden_slot(int gate) { return gate == 2 ? 3 : gate; }

  static FASTRNN_INLINE Value forward(Value (&slots)[kSlots], Value& carry) {
    auto& [r, z, n, n_hidden] = slots;
    r = Math::sigmoid(r), z = Math::sigmoid(z), n = Math::tanh(n + r * n_hidden);
    return carry = n + z * (carry - n);
  }

  static FASTRNN_INLINE void backward(Value (&slots)[kSlots], Value carry, Value grad_h,
                                      Value& grad_carry) {
    const auto [r, z, n, n_hidden] = slots;
    grad_h += grad_carry;
    const Value grad_n = grad_h * (1.0f - z) * (1.0f - n * n);
    slots[0] = grad_n * n_hidden * r * (1.0f - r);
    slots[1] = grad_h * (carry - n) * z * (1.0f - z);
    slots[2] = grad_n;
    slots[3] = grad_n * r;
    grad_carry = grad_h * z;
  }
};

// Elman's cell, torch's `RNN`. Its one slot is left holding h.
template <class Math>
struct RnnTanh {
  using Value = typename Math::Value;
  static constexpr const char* kName = "rnn_tanh";
  static constexpr int kGates = 1, kSlots = 1, kStates = 1;
  static constexpr bool kCarries = false;
  static constexpr int hidden_slot(int gate) { return gate; }

  static FASTRNN_INLINE Value forward(Value (&slots)[kSlots], Value&) {
    return slots[0] = Math::tanh(slots[0]);
  }

  static FASTRNN_INLINE void backward(Value (&slots)[kSlots], Value, Value grad_h, Value&) {
    slots[0] = grad_h * (1.0f - slots[0] * slots[0]);
  }
};

// `threshold(x, value)` is zero where x <= 0, and `value` elsewhere. So, as in torch, a NaN passes
// forward and lets the gradient pass back.
template <class Math>
struct RnnRelu : RnnTanh<Math> {
  using Value = typename Math::Value;
  static constexpr const char* kName = "rnn_relu";

  static FASTRNN_INLINE Value forward(Value (&slots)[1], Value&) {
    return slots[0] = Math::threshold(slots[0], slots[0]);
  }

  static FASTRNN_INLINE void backward(Value (&slots)[1], Value, Value grad_h, Value&) {
    slots[0] = Math::threshold(slots[0], grad_h);
  }
};

template <template <class> class... Cells>
struct CellList {};

// Those that the CPU kernels are built for. CUDA compiles a cell when it is first used.
using AllCells = CellList<Lstm, Gru, RnnTanh, RnnRelu>;

}  // namespace fastrnn
