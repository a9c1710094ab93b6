// All but the product, on the routes that launch each step.
//
// A thread has some cells, which a `Layout` places:
//
//   kRows, row(i)          its rows, counted from the warp's first
//   kUnits, unit           its units, 8 apart
//   warp_row, kWarpRows    the rows of its warp, at most 32
//
// It makes a step's object before the product, which starts its loads, and calls `finish` after it.
#pragma once

#include "cuda/kernels/units.cuh"

namespace fastrnn::cuda {

// A row's h in `Forward::operands`.
FASTRNN_INLINE Stored* h_operand(const Forward& p, int step, int row) {
  return p.operands + Index{position(p, step, row)} * p.operand_width + p.padded_inputs;
}

// A row of `Backward::operands`.
FASTRNN_INLINE Stored* gradient_operand(const Backward& p, int step, int row) {
  return p.operands + (Index{step & 1} * p.rows + row) * (kGates * p.padded_hidden);
}

// A warp with 32 consecutive units, each thread's in the same few rows.
template <int kCount>
struct WholeRows {
  static constexpr int kRows = kCount, kUnits = 1, kWarpRows = kCount;
  int warp_row, unit;

  static FASTRNN_INLINE int row(int i) { return i; }
};

// Cell i is row `i / kUnits`, unit `i % kUnits`.
template <class Layout, class Problem>
class StepCells {
 public:
  static constexpr int kUnits = Layout::kUnits, kCells = Layout::kRows * kUnits;

  FASTRNN_INLINE StepCells(const Problem& p, Layout layout)
      : p_(p), layout_(layout), boundary_(p, layout.warp_row, Layout::kWarpRows) {}

 protected:
  FASTRNN_INLINE Place place(int i) const {
    return {p_, layout_.warp_row + layout_.row(i / kUnits), layout_.unit, i % kUnits * 8};
  }

  FASTRNN_INLINE void cross_boundary(State (&states)[kCells]) const {
    const Word closed = boundary_.closed();
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      states[i] = states[i].cross(closed >> layout_.row(i / kUnits) & 1);
    }
  }

  const Problem& p_;
  Layout layout_;
  Boundary boundary_;
};

template <class Layout>
class ForwardCells : public StepCells<Layout, Forward> {
  using Base = StepCells<Layout, Forward>;

 protected:
  using Base::Base, Base::kCells, Base::place, Base::p_;

  // Leaves the states at `boundary` for the next launch, or for the caller.
  FASTRNN_INLINE void store_states(int boundary, State (&states)[kCells]) const {
    Base::cross_boundary(states);
    if (boundary == p_.steps) {
      FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) place(i).put(p_.h_n, p_.c_n, states[i]);
      return;
    }
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      const Place at = place(i);
      // Padding is an operand too, so it is written.
      store_if(at.row < p_.rows, opaque(h_operand(p_, boundary, at.row) + at.unit) + at.offset,
               Precision::round(at.inside() ? states[i].h : 0.0f));
      if (kCarries) store_if(at.inside(), at.in(p_.carries), states[i].carry);
    }
    if (!p_.saved_h) return;
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      save_entering(p_, place(i).at(boundary), states[i]);
    }
  }
};

// Takes the caller's state over the first boundary.
template <class Layout>
struct FirstStep : ForwardCells<Layout> {
  FASTRNN_INLINE FirstStep(const Forward& p, Layout layout) : ForwardCells<Layout>(p, layout) {
    this->boundary_.fetch_first(p);
    State states[Layout::kRows * Layout::kUnits];
    FASTRNN_UNROLL for (int i = 0; i < Layout::kRows * Layout::kUnits; ++i) {
      states[i] = fetch_initial_state(p, this->place(i));
    }
    this->store_states(0, states);
  }
};

template <class Layout>
class ForwardStep : ForwardCells<Layout> {
  using Base = ForwardCells<Layout>;
  using Base::kCells, Base::place, Base::p_;

 public:
  FASTRNN_INLINE ForwardStep(const Forward& p, Layout layout, int step)
      : Base(p, layout), step_(step) {
    Base::boundary_.fetch(step + 1);
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      if (kCarries) load_if(place(i).inside(), carries_[i], place(i).in(p.carries));
    }
  }

  // `sums` are whole: the biases and both products.
  FASTRNN_INLINE void finish(Slots (&sums)[kCells]) const {
    State states[kCells];
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      states[i] = cell_forward(sums[i], carries_[i]);
      store_output(p_, place(i).at(step_), states[i].h);
    }
    if (p_.saved_h) {
      FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) save_slots(p_, place(i).at(step_), sums[i]);
    }
    Base::store_states(step_ + 1, states);
  }

 private:
  int step_;
  float carries_[kCells] = {};
};

// Back over a boundary, then through the step before it, if there is one. A thread adds to line
// `partial` of `bias_partials`.
template <class Layout>
class BackwardStep : StepCells<Layout, Backward> {
  using Base = StepCells<Layout, Backward>;
  using Base::kCells, Base::kUnits, Base::place, Base::p_;

 public:
  FASTRNN_INLINE BackwardStep(const Backward& p, Layout layout, int boundary, int partial)
      : Base(p, layout), step_(boundary - 1), partial_(partial) {
    Base::boundary_.fetch(boundary);
    if (boundary == p.steps) {
      FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
        grads_[i] = place(i).get(p.grad_h_n, p.grad_c_n);
      }
    } else {
      FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
        if (kCarries) load_if(place(i).inside(), grads_[i].carry, place(i).in(p.carries));
        if (i < kUnits) load_if(has_partial(i), totals_[i], bias_partial(p, partial, place(i)));
      }
    }
    if (step_ < 0) return;
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) saved_[i].fetch(p, place(i).at(step_));
  }

  // `products` are the gradients of h from the step after the boundary.
  FASTRNN_INLINE void finish(const float (&products)[kCells]) {
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      grads_[i].h += place(i).inside() ? products[i] : 0.0f;
    }
    Base::cross_boundary(grads_);
    if (step_ < 0) {
      FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
        store_initial_gradient(p_, place(i), grads_[i]);
      }
      return;
    }
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      const Place at = place(i);
      const Slots grads = cell_backward(saved_[i], grads_[i], totals_[i % kUnits]);
      store_gradients(p_, at.at(step_), grads);
      if (kCarries) store_if(at.inside(), at.in(p_.carries), grads_[i].carry);
      FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
        Stored* operand = gradient_operand(p_, step_, at.row) + gate * p_.padded_hidden + at.unit;
        store_if((p_.operands != nullptr) & (at.row < p_.rows), opaque(operand) + at.offset,
                 Precision::round(grads.values[Cell::hidden_slot(gate)]));
      }
    }
    FASTRNN_UNROLL for (int i = 0; i < kUnits; ++i) {
      store_if(has_partial(i), bias_partial(p_, partial_, place(i)), totals_[i]);
    }
  }

 private:
  FASTRNN_INLINE bool has_partial(int i) const {
    return (partial_ < p_.partial_count) & (place(i).unit + place(i).offset < p_.hidden);
  }

  int step_, partial_;
  Slots totals_[kUnits] = {};
  State grads_[kCells] = {};
  Saved saved_[kCells];
};

}  // namespace fastrnn::cuda
