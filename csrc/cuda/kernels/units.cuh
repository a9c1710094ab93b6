// One hidden unit of one row: its traffic with memory, its cell and its reset, in every time loop.
//
// Fetching is apart from advancing, so that a thread can ask for all it needs before it stores
// anything: a load that follows a store has to wait its turn.
#pragma once

#include "cuda/kernels/numerics.cuh"

namespace fastrnn::cuda {

// A place outside the problem reads zeros, stores nothing, and finds every boundary closed.
struct Place {
  const Layer<Stored>& p;
  int row, unit;

  FASTRNN_INLINE bool inside() const { return row < p.rows && unit < p.hidden; }
  FASTRNN_INLINE Index position(int step) const {
    return Index{step} * p.step_stride + Index{row} * p.row_stride;
  }

  // Indices into arrays of [B, H], and of [positions, parts * H].
  FASTRNN_INLINE Index in_state() const { return Index{row} * p.hidden + unit; }
  FASTRNN_INLINE Index in_sequence(int step, int parts = 1, int part = 0) const {
    return (position(step) * parts + part) * p.hidden + unit;
  }

  // A null array reads as zeros, and takes no store.
  template <class T>
  FASTRNN_INLINE float get(const T* array, Index index) const {
    return array && inside() ? static_cast<float>(array[index]) : 0.0f;
  }

  template <class T, class Value>
  FASTRNN_INLINE void put(T* array, Index index, Value value) const {
    if (array && inside()) array[index] = value;
  }

  FASTRNN_INLINE Slots get_slots(int step) const {
    return inside() ? p.slots[in_sequence(step)] : Slots{};
  }

  FASTRNN_INLINE bool is_open(int boundary) const {
    return inside() && !(p.closed && p.closed[Index{boundary} * p.rows + row]);
  }
};

// A state, or its gradient.
struct State {
  float h, carry;

  // Selected, not multiplied: a NaN stays in its own episode.
  FASTRNN_INLINE State cross(bool open) const { return {open ? h : 0.0f, open ? carry : 0.0f}; }
};

// What a unit's sums start from.
FASTRNN_INLINE Slots fetch_biases(const Forward<Stored>& p, int unit) {
  const Place at{p, 0, unit};
  Slots sums{};
  FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
    sums.values[gate] += at.get(p.b_ih, gate * p.hidden + unit);
    sums.values[Cell::hidden_slot(gate)] += at.get(p.b_hh, gate * p.hidden + unit);
  }
  return sums;
}

// The state that enters a launch which begins at `step`.
FASTRNN_INLINE State fetch_state(const Forward<Stored>& p, Place at, int step) {
  const Index i = at.in_state();
  const State state = step ? State{at.get(p.out, at.in_sequence(step - 1)), at.get(p.carries, i)}
                           : State{at.get(p.h0, i), at.get(kHasC ? p.c0 : p.h0, i)};
  return state.cross(at.is_open(step));
}

// Runs the cell on `sums`, and stores its results.
FASTRNN_INLINE State advance(const Forward<Stored>& p, Place at, int step, Slots sums,
                             const State entering) {
  State leaving = entering;
  leaving.h = Cell::forward(sums.values, leaving.carry);
  at.put(p.out, at.in_sequence(step), leaving.h);
  if (p.saved_h) {
    at.put(p.slots, at.in_sequence(step), sums);
    at.put(p.saved_h, at.in_sequence(step), entering.h);
    if (kHasC) at.put(p.saved_c, at.in_sequence(step), entering.carry);
  }
  return leaving;
}

// Leaves the state at `boundary` for the next launch, or for the caller.
FASTRNN_INLINE void store_state(const Forward<Stored>& p, Place at, int boundary, State state) {
  if (boundary < p.steps) return at.put(p.carries, at.in_state(), state.carry);
  at.put(p.h_n, at.in_state(), state.h);
  at.put(p.c_n, at.in_state(), state.carry);
}

// What backward needs of a step.
struct Saved {
  Slots slots;
  float carry, grad_out;
};

FASTRNN_INLINE Saved fetch_saved(const Backward<Stored>& p, Place at, int step) {
  const Index i = at.in_sequence(step);
  const float carry = kHasC ? at.get(p.saved_c, i) : at.get(p.saved_h, i);
  return {at.get_slots(step), carry, at.get(p.grad_out, i)};
}

FASTRNN_INLINE State fetch_final_gradient(const Backward<Stored>& p, Place at) {
  return {at.get(p.grad_h_n, at.in_state()), at.get(p.grad_c_n, at.in_state())};
}

// Goes back through the cell and returns the carry's gradient. `saved.slots` become the sums'.
FASTRNN_INLINE float retreat(const Backward<Stored>& p, Place at, int step, Saved& saved,
                             State grad) {
  Cell::backward(saved.slots.values, saved.carry, grad.h + saved.grad_out, grad.carry);
  FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
    const Index i = at.in_sequence(step, kGates, gate);
    at.put(p.grad_from_x, i, saved.slots.values[gate]);
    if (kGates < kSlots) at.put(p.grad_from_h, i, saved.slots.values[Cell::hidden_slot(gate)]);
  }
  return grad.carry;
}

FASTRNN_INLINE void store_initial_gradient(const Backward<Stored>& p, Place at, State grad) {
  at.put(p.grad_h0, at.in_state(), kHasC ? grad.h : grad.h + grad.carry);
  at.put(p.grad_c0, at.in_state(), grad.carry);
}

// A backward launch of one step: back over a boundary, then through the step before it, if any.
struct Crossing {
  State grad;
  Saved saved;
  bool open;

  FASTRNN_INLINE void fetch(const Backward<Stored>& p, Place at, int boundary) {
    grad = boundary == p.steps ? fetch_final_gradient(p, at)
                               : State{0.0f, at.get(p.carries, at.in_state())};
    saved = boundary ? fetch_saved(p, at, boundary - 1) : Saved{};
    open = at.is_open(boundary);
  }

  // `product` is the gradient of h from the step after the boundary.
  FASTRNN_INLINE void finish(const Backward<Stored>& p, Place at, int boundary, float product) {
    const State crossed = State{grad.h + product, grad.carry}.cross(open);
    if (!boundary) return store_initial_gradient(p, at, crossed);
    at.put(p.carries, at.in_state(), retreat(p, at, boundary - 1, saved, crossed));
  }
};

}  // namespace fastrnn::cuda
