// One hidden unit of one row: its traffic with memory, its cell and its reset, on every route.
//
// Fetching is apart from using, so that a thread can ask for all it needs before a product, and
// find it there afterwards.
#pragma once

#include "cuda/kernels/problem.h"

namespace fastrnn::cuda {

// A state, or its gradient.
struct State {
  float h, carry;

  // Selected, not multiplied: a NaN stays in its own episode.
  FASTRNN_INLINE State cross(bool closed) const {
    return {closed ? 0.0f : h, closed ? 0.0f : carry};
  }
};

// Outside the problem it means nothing, and may wrap.
FASTRNN_INLINE int position(const Layer& p, int step, int row) {
  return unsigned(step) * p.step_stride + unsigned(row) * p.row_stride;
}

// Reads a boundary of up to 32 rows, one to a lane, so that a warp needs one load for them all.
class Boundary {
 public:
  FASTRNN_INLINE Boundary(const Layer& p, int first_row, int rows)
      : p_(p), row_(first_row + lane()), inside_(lane() < rows && row_ < p.rows) {}

  FASTRNN_INLINE void fetch(int boundary) {
    load_if(inside_, flag_, p_.closed + row_ + Index{boundary} * p_.rows);
  }

  // The first one, for the launch that is still writing `closed`.
  FASTRNN_INLINE void fetch_first(const Forward& p) {
    load_if(inside_ & (p.reset != nullptr), flag_, p.reset + position(p, 0, row_));
  }

  // A bit for each row. The whole warp must ask.
  FASTRNN_INLINE Word closed() const { return ballot(flag_); }

 private:
  const Layer& p_;
  int row_;
  bool inside_;
  Word flag_ = 0;
};

// A unit at a position. Outside the problem it fetches nothing and stores nothing.
struct Element {
  bool inside;
  Index index;       // into arrays of [positions, H]
  Index gate_index;  // of the first gate, into arrays of [positions, G * H]
  int offset;

  template <class T>
  FASTRNN_INLINE T* in(T* array) const {
    return opaque(array + index) + offset;
  }
};

struct Place {
  const Layer& p;
  int row, unit;
  int offset = 0;  // a constant to add to `unit`: kept apart, it goes into the address for free

  FASTRNN_INLINE bool inside() const { return (row < p.rows) & (unit + offset < p.hidden); }

  // In an array of [B, H].
  template <class T>
  FASTRNN_INLINE T* in(T* array) const {
    return opaque(array + (Index{row} * p.hidden + unit)) + offset;
  }

  FASTRNN_INLINE Element at(int step) const {
    const Index at = position(p, step, row);
    return {inside(), at * p.hidden + unit, at * (kGates * p.hidden) + unit, offset};
  }

  // A null array reads as zeros, and takes no store.
  FASTRNN_INLINE State get(const Stored* h, const Stored* carry) const {
    Stored values[2] = {};
    load_if(inside() & (h != nullptr), values[0], in(h));
    if (kCarries) load_if(inside() & (carry != nullptr), values[1], in(carry));
    return {values[0], values[1]};
  }

  FASTRNN_INLINE void put(Stored* h, Stored* c, State state) const {
    store_if<Stored>(inside() & (h != nullptr), in(h), state.h);
    if (kHasC) store_if<Stored>(inside() & (c != nullptr), in(c), state.carry);
  }
};

// Before any reset.
FASTRNN_INLINE State fetch_initial_state(const Forward& p, Place place) {
  return place.get(p.h0, kHasC ? p.c0 : p.h0);
}

// The biases and the input's products, on the routes that begin with `project`.
FASTRNN_INLINE void fetch_projected(const Forward& p, Element at, Slots& sums) {
  load_if(at.inside, sums, at.in(p.slots));
}

// Runs the cell. `slots` go from its sums to what backward needs.
FASTRNN_INLINE State cell_forward(Slots& slots, float carry) {
  const float h = Cell::forward(slots.values, carry);
  return {h, carry};
}

FASTRNN_INLINE void store_output(const Forward& p, Element at, float h) {
  store_if<Stored>(at.inside, at.in(p.out), h);
}

FASTRNN_INLINE void save_slots(const Forward& p, Element at, const Slots& slots) {
  store_if(at.inside, at.in(p.slots), slots);
}

FASTRNN_INLINE void save_entering(const Forward& p, Element at, State state) {
  store_if<Stored>(at.inside, at.in(p.saved_h), state.h);
  if (kHasC) store_if(at.inside, at.in(p.saved_c), state.carry);
}

// What backward needs of a step.
struct Saved {
  Slots slots{};
  float c{};
  Stored h{}, grad_out{};

  FASTRNN_INLINE void fetch(const Backward& p, Element at) {
    load_if(at.inside, slots, at.in(p.slots));
    if (kHasC) load_if(at.inside, c, at.in(p.saved_c));
    if (kCarries && !kHasC) load_if(at.inside, h, at.in(p.saved_h));
    load_if(at.inside & (p.grad_out != nullptr), grad_out, at.in(p.grad_out));
  }
};

// Goes back through the cell, and returns the gradients of its sums. They are added to `total`.
FASTRNN_INLINE Slots cell_backward(Saved saved, State& grad, Slots& total) {
  const float carry = kHasC ? saved.c : float(saved.h);
  Cell::backward(saved.slots.values, carry, grad.h + saved.grad_out, grad.carry);
  FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) total.values[s] += saved.slots.values[s];
  return saved.slots;
}

FASTRNN_INLINE void store_gradients(const Backward& p, Element at, const Slots& grads) {
  FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
    const Index i = at.gate_index + gate * p.hidden;
    store_if<Stored>(at.inside, opaque(p.grad_from_x + i) + at.offset, grads.values[gate]);
    if (!kSplitsProducts) continue;
    store_if<Stored>(at.inside, opaque(p.grad_from_h + i) + at.offset,
                     grads.values[Cell::hidden_slot(gate)]);
  }
}

FASTRNN_INLINE void store_initial_gradient(const Backward& p, Place place, State grad) {
  place.put(p.grad_h0, p.grad_c0, kHasC ? grad : State{grad.h + grad.carry, 0.0f});
}

// One of a unit's `bias_partials`. Each belongs to one thread.
FASTRNN_INLINE Slots* bias_partial(const Backward& p, int partial, Place place) {
  return Place{p, partial, place.unit, place.offset}.in(p.bias_partials);
}

}  // namespace fastrnn::cuda
