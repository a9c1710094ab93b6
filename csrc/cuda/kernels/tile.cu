// One launch for each step: a tiled product, with the cell and the reset as its epilogue.
//
// Forward includes the input's product, so the sums never leave the chip.
#include "cuda/kernels/step.cuh"
#include "cuda/kernels/tile.cuh"

namespace fastrnn::cuda::tile {

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    tile_forward(const Forward p, const int step) {
  const Origin origin(p);
  const int depth = p.operand_width;
  Product<kGates> product(p, origin, p.weights, depth, depth, p.rows, [&](int row) {
    return p.operands + Index{position(p, step, row)} * depth;
  });
  const ForwardStep rest(p, origin, step);

  Sums<kSlots> sums = biased_sums(p, origin);
  if (kSplitsProducts) product.add_to(sums, p.padded_inputs, [](int gate) { return gate; });
  product.add_to(sums, depth, [](int gate) { return Cell::hidden_slot(gate); });

  Slots slots[kCells];
  FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) slots[i] = slots_of(sums, i);
  rest.finish(slots);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    tile_backward(const Backward p, const int boundary) {
  const Origin origin(p);
  // All gates lie along the depth here, which is a multiple of 32.
  const int width = kGates * p.padded_hidden, depth = boundary < p.steps ? width : 0;
  Product<1, 32 / kPerSlab> product(p, origin, p.transposed, width, depth, p.rows,
                                    [&](int row) { return gradient_operand(p, boundary, row); });
  BackwardStep rest(p, origin, boundary, origin.row_set());

  Sums<1> sums;
  product.add_to(sums, depth, [](int) { return 0; });

  float products[kCells];
  FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) products[i] = sums(0, i);
  rest.finish(products);
}

}  // namespace fastrnn::cuda::tile
