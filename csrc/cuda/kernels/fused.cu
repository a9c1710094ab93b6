// One launch for each step: a tiled product, with the cell and the reset as its epilogue.
//
// Forward includes the input's product, so a rollout step is this one launch.
#include "cuda/kernels/tile.cuh"
#include "cuda/kernels/units.cuh"

namespace fastrnn::cuda {

using tile::kSums;

extern "C" __global__ void __launch_bounds__(tile::kThreads, 1)
    fused_forward(const Forward<Stored> p, const int step) {
  const tile::Corner corner(p.hidden);
  auto place = [&](int i) { return Place{p, corner.row(i), corner.unit(i)}; };

  const tile::Operands<kGates> x(corner, p.w_ih, p.hidden, p.inputs, [&](int row) {
    const Place at{p, row, 0};
    return at.inside() ? p.x + at.position(step) * p.inputs : nullptr;
  });
  const tile::Operands<kGates> h(corner, p.w_hh, p.hidden, p.hidden, [&](int row) -> const Stored* {
    const Place at{p, row, 0};
    if (!at.is_open(step)) return nullptr;
    return step ? p.out + at.in_sequence(step - 1) : p.h0 + at.in_state();
  });

  tile::Sums<kSlots> sums;
  tile::stream<kGates>(
      x.chunks() + h.chunks(),
      [&](int chunk, Piece* stage) {
        chunk < x.chunks() ? x.copy(chunk, stage) : h.copy(chunk - x.chunks(), stage);
      },
      [&](int chunk, Piece* stage) {
        if (kGates == kSlots || chunk < x.chunks()) {
          sums.add<kGates>(stage, [](int gate) { return gate; });
        } else {
          sums.add<kGates>(stage, [](int gate) { return Cell::hidden_slot(gate); });
        }
      });

  Slots slots[kSums];
  State states[kSums];
  bool open[kSums];
  FASTRNN_UNROLL for (int i = 0; i < kSums; ++i) {
    slots[i] = sums.plus(fetch_biases(p, corner.unit(i)), i);
    states[i] = fetch_state(p, place(i), step);
    open[i] = place(i).is_open(step + 1);
  }
  FASTRNN_UNROLL for (int i = 0; i < kSums; ++i) {
    const State leaving = advance(p, place(i), step, slots[i], states[i]);
    store_state(p, place(i), step + 1, leaving.cross(open[i]));
  }
}

extern "C" __global__ void __launch_bounds__(tile::kThreads, 1)
    fused_backward(const Backward<Stored> p, const int boundary) {
  const tile::Corner corner(p.hidden);
  auto place = [&](int i) { return Place{p, corner.row(i), corner.unit(i)}; };

  Crossing crossings[kSums];
  FASTRNN_UNROLL for (int i = 0; i < kSums; ++i) crossings[i].fetch(p, place(i), boundary);

  // All gates lie along the depth here, so the tile has one.
  const tile::Operands<1> after(
      corner, p.w_hh_transposed, p.hidden, kGates * p.hidden, [&](int row) {
        const Place at{p, row, 0};
        return at.inside() ? p.grad_from_h + at.in_sequence(boundary, kGates) : nullptr;
      });
  tile::Sums<1> sums;
  tile::stream<1>(
      boundary < p.steps ? after.chunks() : 0,
      [&](int chunk, Piece* stage) { after.copy(chunk, stage); },
      [&](int, Piece* stage) { sums.add<1>(stage, [](int) { return 0; }); });

  FASTRNN_UNROLL for (int i = 0; i < kSums; ++i) {
    crossings[i].finish(p, place(i), boundary, sums(0, i));
  }
}

}  // namespace fastrnn::cuda
