// The cell and the reset of one step, after cuBLAS has made that step's product.
//
// A thread has one unit of `kRows` rows, and a warp has 32 units of the same rows.
#include "cuda/kernels/units.cuh"

namespace fastrnn::cuda::cublas {

constexpr int kThreads = 128, kRows = 4;

// Gives a thread's places. Padding is included, so that a warp lies inside or outside as a whole.
struct Places {
  const Layer& p;
  unsigned across = ceil_div(p.padded_hidden, kThreads);
  int first_row = blockIdx.x / across * kRows, unit = blockIdx.x % across * kThreads + thread();

  FASTRNN_INLINE Place operator()(int i) const { return {p, first_row + i, unit}; }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    cublas_forward(const Forward p, const int step) {
  const Places place{p};
  if (place.unit >= p.padded_hidden) return;
  Boundary after(p, place.first_row, kRows);
  after.fetch(step + 1);
  const Index width = kGates * p.padded_hidden;
  const Slots biases = summed_biases(p, place.unit);
  Slots slots[kRows];
  State states[kRows] = {};
  FASTRNN_UNROLL for (int i = 0; i < kRows; ++i) {
    if (kCarries) load_if(place(i).inside(), states[i].carry, place(i).in(p.carries));
    const int row = place(i).row < p.rows ? place(i).row : place.first_row;
    slots[i] = biases;
    FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
      const float* product = p.products + row * width + gate * p.padded_hidden + place.unit;
      slots[i].values[gate] += *product;
      if (kSplitsProducts) slots[i].values[Cell::hidden_slot(gate)] += product[p.rows * width];
    }
  }
  const Word closed = after.closed();
  FASTRNN_UNROLL for (int i = 0; i < kRows; ++i) {
    states[i] = cell_forward(slots[i], states[i].carry);
    store_output(p, place(i).at(step), states[i].h);
    states[i] = states[i].cross(closed >> i & 1);
    if (step + 1 < p.steps) pack_state(p, place(i), step + 1, states[i].h);
  }
  leave_step(p, step, slots, states, place);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    cublas_backward(const Backward p, const int boundary) {
  const Places place{p};
  const bool is_last = boundary == p.steps;
  Boundary flags(p, place.first_row, kRows);
  flags.fetch(boundary);
  Slots totals{}, *own_totals = bias_partial(p, place.first_row / kRows, place(0));
  load_if(place(0).inside() & !is_last, totals, own_totals);
  State grads[kRows];
  Saved saved[kRows];
  FASTRNN_UNROLL for (int i = 0; i < kRows; ++i) {
    const Place at = place(i);
    grads[i] = is_last ? at.get(p.grad_h_n, p.grad_c_n) : State{};
    load_if(at.inside() & !is_last, grads[i].h, at.in(p.products));
    if (kCarries) load_if(at.inside() & !is_last, grads[i].carry, at.in(p.carries));
    if (boundary > 0) saved[i].fetch(p, at.at(boundary - 1));
  }
  const Word closed = flags.closed();
  FASTRNN_UNROLL for (int i = 0; i < kRows; ++i) grads[i] = grads[i].cross(closed >> i & 1);
  go_through_step(p, boundary, saved, grads, totals, place, [](int, const Slots&) {});
  store_if(place(0).inside(), own_totals, totals);
}

}  // namespace fastrnn::cuda::cublas
