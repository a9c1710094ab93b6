// The time loops of the routes that keep the recurrent weights on chip, and launch once a pass.
//
// Each warp has 16 units of every gate, and a cell's state never leaves its thread. What a step
// reads from memory is asked for a step ahead. A `Product` has:
//
//   kBlockRows                     the block's rows
//   kRows, first_row()             the thread's, within those
//   kUnits, first_unit()           the thread's units
//   put(step, operands)            gives the block the cells' h, or each gate's gradient
//   multiply(step, products)       waits for every warp's `put`, and gives each cell its product
//                                  with each gate's weights, or the sum of those
//
// Where steps alternate between two buffers in shared memory, one barrier a step is enough: nobody
// can be two steps ahead of a reader.
#pragma once

#include "cuda/kernels/units.cuh"

namespace fastrnn::cuda::persistent {

constexpr int kHidden = FASTRNN_HIDDEN;  // H'
constexpr int kThreads = kHidden / kMmaWide * kWarp;

// The line of weights that gives a unit its product with a gate's operand.
FASTRNN_INLINE Stored* weights_line(const Forward& p, int gate, int unit) {
  return p.weights + (gate * kHidden + unit) * kHidden;
}

FASTRNN_INLINE Stored* weights_line(const Backward& p, int gate, int unit) {
  return p.transposed + (unit * kGates + gate) * kHidden;
}

// A thread's cells, as a `Product` lays them out: `kRows` consecutive rows of one unit, and then
// of the unit 8 further on.
template <class Product>
class Cells {
 public:
  static constexpr int kRows = Product::kRows, kCount = kRows * Product::kUnits;

  explicit FASTRNN_INLINE Cells(const Layer& p)
      : p_(p), boundary_(p, blockIdx.x * Product::kBlockRows, Product::kBlockRows) {}

  FASTRNN_INLINE Place place(int i) const {
    const int row = blockIdx.x * Product::kBlockRows + Product::first_row() + i % kRows;
    return {p_, row, Product::first_unit(), i / kRows * 8};
  }

  FASTRNN_INLINE Element at(int step, int i) const {
    Element element = place(i).at(step);
    element.saved_index = element.index;  // as it is for such an H, which the compiler cannot know
    return element;
  }

  FASTRNN_INLINE void fetch_boundary(int boundary) { boundary_.fetch(boundary); }

  FASTRNN_INLINE void cross_boundary(State (&states)[kCount]) const {
    const Word closed = boundary_.closed() >> Product::first_row();
    FASTRNN_UNROLL for (int i = 0; i < kCount; ++i) {
      states[i] = states[i].cross(closed >> i % kRows & 1);
    }
  }

 private:
  const Layer& p_;
  Boundary boundary_;
};

template <bool kSaves, class Product>
FASTRNN_INLINE void forward(const Forward& p, Product& product) {
  constexpr int kCells = Cells<Product>::kCount;
  Cells<Product> cells(p);
  State states[kCells];
  Slots projected[kCells] = {};
  cells.fetch_boundary(0);
  FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
    states[i] = fetch_initial_state(p, cells.place(i));
    fetch_projected(p, cells.at(0, i), projected[i]);
  }
  cells.cross_boundary(states);
  FASTRNN_KEEP_LOOP for (int step = 0; step < p.steps; ++step) {
    float h[1][kCells];
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) h[0][i] = states[i].h;
    product.put(step, h);
    cells.fetch_boundary(step + 1);
    float products[kGates][kCells];
    product.multiply(step, products);
    Slots slots[kCells];
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      if (kSaves) save_entering(p, cells.at(step, i), states[i]);
      slots[i] = projected[i];
      FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
        slots[i].values[Cell::hidden_slot(gate)] += products[gate][i];
      }
      // The last step asks for its own again, which saves a predicate.
      fetch_projected(p, cells.at(step + 1 < p.steps ? step + 1 : step, i), projected[i]);
    }
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      states[i] = cell_forward(slots[i], states[i].carry);
      store_output(p, cells.at(step, i), states[i].h);
      if (kSaves) save_slots(p, cells.at(step, i), slots[i]);
    }
    cells.cross_boundary(states);
  }
  FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) cells.place(i).put(p.h_n, p.c_n, states[i]);
}

template <class Product>
FASTRNN_INLINE void forward(const Forward& p, Product& product) {
  p.saved_h ? forward<true>(p, product) : forward<false>(p, product);
}

template <class Product>
FASTRNN_INLINE void backward(const Backward& p, Product& product) {
  constexpr int kCells = Cells<Product>::kCount, kRows = Product::kRows;
  Cells<Product> cells(p);
  State grads[kCells];
  Saved saved[kCells];
  Slots totals[Product::kUnits] = {};
  cells.fetch_boundary(p.steps);
  FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
    grads[i] = cells.place(i).get(p.grad_h_n, p.grad_c_n);
    saved[i].fetch(p, cells.at(p.steps - 1, i));
  }
  cells.cross_boundary(grads);
  FASTRNN_KEEP_LOOP for (int step = p.steps - 1; step >= 0; --step) {
    float operands[kGates][kCells];
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      const Slots slots = cell_backward(saved[i], grads[i], totals[i / kRows]);
      saved[i].fetch(p, cells.at(step ? step - 1 : 0, i));
      FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
        operands[gate][i] = slots.values[Cell::hidden_slot(gate)];
      }
      store_gradients(p, cells.at(step, i), slots);
    }
    product.put(step, operands);
    cells.fetch_boundary(step);
    float grad_h[1][kCells];
    product.multiply(step, grad_h);
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) grads[i].h = grad_h[0][i];
    cells.cross_boundary(grads);
  }
  FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
    const Place place = cells.place(i);
    store_initial_gradient(p, place, grads[i]);
    if (i % kRows) continue;
    store_if(place.inside(), bias_partial(p, place.row / kRows, place), totals[i / kRows]);
  }
}

}  // namespace fastrnn::cuda::persistent
