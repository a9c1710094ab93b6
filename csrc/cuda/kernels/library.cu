// The cell and the reset of one step, after cuBLAS has made that step's product.
//
// cuBLAS knows of no mask, so a row's product is dropped here if its boundary is closed.
#include "cuda/kernels/units.cuh"

namespace fastrnn::cuda {

FASTRNN_INLINE Place this_threads_place(const Layer<Stored>& p) {
  const int across = ceil_div(p.hidden, library::kThreads);
  return {p, int(blockIdx.x / across), int(blockIdx.x % across * library::kThreads + threadIdx.x)};
}

FASTRNN_INLINE float to_tf32(float x) { return __uint_as_float(round_to_tf32(x) & kTf32Bits); }

// cuBLAS may use tf32 or not, as it likes. On operands that are rounded already, either way gives
// what a rollout step does in fused.cu.
extern "C" __global__ void __launch_bounds__(library::kThreads)
    library_round(const Rounding p, int) {
  const Index i = Index{blockIdx.x} * library::kThreads + threadIdx.x;
  if (i < p.count) p.to[i] = to_tf32(static_cast<const float*>(p.from)[i]);
}

extern "C" __global__ void __launch_bounds__(library::kThreads)
    library_forward(const Forward<Stored> p, const int step) {
  const Place at = this_threads_place(p);
  const bool open_before = at.is_open(step), open_after = at.is_open(step + 1);
  Slots sums = fetch_biases(p, at.unit);
  FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
    const float product = at.get(p.products, (Index{at.row} * kGates + gate) * p.hidden + at.unit);
    sums.values[gate] += at.get(p.from_x, at.in_sequence(step, kGates, gate));
    sums.values[Cell::hidden_slot(gate)] += open_before ? product : 0.0f;
  }
  const State leaving = advance(p, at, step, sums, fetch_state(p, at, step));
  at.put(p.rounded, at.in_state(), to_tf32(leaving.h));
  store_state(p, at, step + 1, leaving.cross(open_after));
}

extern "C" __global__ void __launch_bounds__(library::kThreads)
    library_backward(const Backward<Stored> p, const int boundary) {
  const Place at = this_threads_place(p);
  Crossing crossing;
  crossing.fetch(p, at, boundary);
  crossing.finish(p, at, boundary, boundary < p.steps ? at.get(p.products, at.in_state()) : 0.0f);
}

}  // namespace fastrnn::cuda
