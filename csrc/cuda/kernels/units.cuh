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
  Index index;        // into arrays of [positions, H]
  Index gate_index;   // of the first gate, into arrays of [positions, G * H]
  Index saved_index;  // into `saved_h`
  int offset;

  template <class T>
  FASTRNN_INLINE T* in(T* array) const {
    return opaque(array + index) + offset;
  }

  FASTRNN_INLINE Stored* saved_h(const Layer& p) const {
    return opaque(p.saved_h + saved_index) + offset;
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
    return {inside(), at * p.hidden + unit, at * (kGates * p.hidden) + unit,
            at * p.saved_width + (p.saved_inputs + unit), offset};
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

FASTRNN_INLINE Slots summed_biases(const Forward& p, int unit) {
  Slots sums{};
  FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
    Stored of_x{}, of_h{};
    load_if((p.b_ih != nullptr) & (unit < p.hidden), of_x, p.b_ih + (gate * p.hidden + unit));
    load_if((p.b_hh != nullptr) & (unit < p.hidden), of_h, p.b_hh + (gate * p.hidden + unit));
    sums.values[gate] += of_x, sums.values[Cell::hidden_slot(gate)] += of_h;
  }
  return sums;
}

// The biases and the input's products, where `project_inputs` has made them beforehand.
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
  store_if<Stored>(at.inside, at.saved_h(p), state.h);
  if (kHasC) store_if(at.inside, at.in(p.saved_c), state.carry);
}

// Writes the h that enters a step into `operands`. Padding is multiplied too, so it is written.
FASTRNN_INLINE void pack_state(const Forward& p, Place place, int step, float h) {
  const Index line = Index{position(p, step, place.row)} * (p.padded_inputs + p.padded_hidden);
  store_if(place.row < p.rows, p.operands + line + p.padded_inputs + place.unit,
           rounded(Stored(place.inside() ? h : 0.0f)));
}

// Stores what backward needs of a step, and the states that have crossed the boundary after it, on
// the routes whose states pass through memory. `place(i)` is the place of cell i.
template <int kCells, class Places>
FASTRNN_INLINE void leave_step(const Forward& p, int step, const Slots (&slots)[kCells],
                               const State (&states)[kCells], Places place) {
  auto each_cell = [](auto work) { FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) work(i); };
  if (p.saved_h) each_cell([&](int i) { save_slots(p, place(i).at(step), slots[i]); });
  if (step + 1 == p.steps) return each_cell([&](int i) { place(i).put(p.h_n, p.c_n, states[i]); });
  each_cell([&](int i) {
    if (kCarries) store_if(place(i).inside(), place(i).in(p.carries), states[i].carry);
  });
  if (p.saved_h) each_cell([&](int i) { save_entering(p, place(i).at(step + 1), states[i]); });
}

// What backward needs of a step.
struct Saved {
  Slots slots{};
  float c{};
  Stored h{}, grad_out{};

  FASTRNN_INLINE void fetch(const Backward& p, Element at) {
    load_if(at.inside, slots, at.in(p.slots));
    if (kHasC) load_if(at.inside, c, at.in(p.saved_c));
    if (kCarries && !kHasC) load_if(at.inside, h, at.saved_h(p));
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

// Takes gradients that have crossed a boundary back through the step before it, on the routes whose
// states pass through memory, and hands those of cell i's sums to `use(i, sums)`. After the first
// boundary they go to the caller instead.
template <int kCells, class Places, class Use>
FASTRNN_INLINE void go_through_step(const Backward& p, int boundary, const Saved (&saved)[kCells],
                                    State (&grads)[kCells], Slots& total, Places place, Use use) {
  if (boundary == 0) {
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) store_initial_gradient(p, place(i), grads[i]);
    return;
  }
  FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
    const Slots of_sums = cell_backward(saved[i], grads[i], total);
    use(i, of_sums);
    store_gradients(p, place(i).at(boundary - 1), of_sums);
    if (kCarries) store_if(place(i).inside(), place(i).in(p.carries), grads[i].carry);
  }
}

// One of a unit's `bias_partials`. Each belongs to one thread.
FASTRNN_INLINE Slots* bias_partial(const Backward& p, int partial, Place place) {
  return Place{p, partial, place.unit, place.offset}.in(p.bias_partials);
}

}  // namespace fastrnn::cuda
