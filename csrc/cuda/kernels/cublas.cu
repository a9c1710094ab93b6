// The cell and the reset of one step, after cuBLAS has made that step's product.
#include "cuda/kernels/step.cuh"

namespace fastrnn::cuda::cublas {

constexpr int kThreads = 128, kRows = 4;

// Padding included, so that a warp lies inside or outside as a whole.
FASTRNN_INLINE WholeRows<kRows> layout_of(const Layer& p) {
  const unsigned across = ceil_div(p.padded_hidden, kThreads);
  return {int(blockIdx.x / across * kRows), int(blockIdx.x % across * kThreads) + thread()};
}

extern "C" __global__ void __launch_bounds__(kThreads)
    cublas_forward(const Forward p, const int step) {
  const WholeRows<kRows> layout = layout_of(p);
  if (layout.unit >= p.padded_hidden) return;
  const ForwardStep rest(p, layout, step);
  const Index width = kGates * p.padded_hidden;
  Slots sums[kRows];
  FASTRNN_UNROLL for (int i = 0; i < kRows; ++i) {
    const int row = layout.warp_row + i < p.rows ? layout.warp_row + i : layout.warp_row;
    sums[i] = p.biases[layout.unit];
    FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
      const float* product = p.products + row * width + gate * p.padded_hidden + layout.unit;
      sums[i].values[gate] += *product;
      if (kSplitsProducts) sums[i].values[Cell::hidden_slot(gate)] += product[p.rows * width];
    }
  }
  rest.finish(sums);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    cublas_backward(const Backward p, const int boundary) {
  const WholeRows<kRows> layout = layout_of(p);
  BackwardStep rest(p, layout, boundary, layout.warp_row / kRows);
  float products[kRows] = {};
  FASTRNN_UNROLL for (int i = 0; i < kRows; ++i) {
    const Place place{p, layout.warp_row + i, layout.unit};
    load_if(place.inside() & (boundary < p.steps), products[i], place.in(p.products));
  }
  rest.finish(products);
}

}  // namespace fastrnn::cuda::cublas
