// What runs before and after a time loop, whichever the route.
#include "cuda/kernels/step.cuh"
#include "cuda/kernels/tile.cuh"

namespace fastrnn::cuda {

constexpr int kThreads = 256, kStateRows = 4;

// Hands each thread one item of several tables, which lie end to end.
class ItemOfThread {
 public:
  // Whether this thread's item is in the next table. If so, it is at `line` and `column`.
  FASTRNN_INLINE bool in_table(Index lines, int columns) {
    if (index_ >= lines * columns) return index_ -= lines * columns, false;
    line = index_ / columns, column = index_ % columns;
    return true;
  }

  int line, column;

 private:
  Index index_ = Index{blockIdx.x} * kThreads + thread();
};

FASTRNN_INLINE void pack_weights(const Forward& p, int line, int k) {
  const int unit = line % p.padded_hidden, from = line / p.padded_hidden * p.hidden + unit;
  const bool of_x = k < p.padded_inputs;
  const int depth = of_x ? p.inputs : p.hidden, first = of_x ? k : k - p.padded_inputs;
  *pieces(p.weights + Index{line} * (p.padded_inputs + p.padded_hidden) + k) = gather(
      of_x ? p.w_ih : p.w_hh, Index{from} * depth + first, unit < p.hidden ? depth - first : 0);
}

FASTRNN_INLINE void pack_biases(const Forward& p, int unit) {
  Slots sums{};
  FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
    const int i = gate * p.hidden + unit;
    if (p.b_ih && unit < p.hidden) sums.values[gate] += p.b_ih[i];
    if (p.b_hh && unit < p.hidden) sums.values[Cell::hidden_slot(gate)] += p.b_hh[i];
  }
  p.biases[unit] = sums;
}

FASTRNN_INLINE void pack_boundary(const Forward& p, int boundary, int row) {
  const bool done = p.done && boundary > 0 && p.done[position(p, boundary - 1, row)];
  const bool reset = p.reset && boundary < p.steps && p.reset[position(p, boundary, row)];
  p.closed[Index{boundary} * p.rows + row] = done || reset;
}

// Threads take units side by side, as they lie in w_hh.
FASTRNN_INLINE void pack_transposed(const Layer& p, ItemOfThread item) {
  const int width = kGates * p.padded_hidden;
  if (!item.in_table(width / kPerPiece, p.padded_hidden)) return;
  const int unit = item.column, k = item.line * kPerPiece, first = k % p.padded_hidden;
  const Index from = k / p.padded_hidden * p.hidden + first;
  *pieces(p.transposed + Index{unit} * width + k) =
      gather(p.w_hh, from * p.hidden + unit, unit < p.hidden ? p.hidden - first : 0, p.hidden);
}

// Rounds, pads and aligns what the other kernels multiply, so that none meets a ragged operand, and
// merges the masks.
extern "C" __global__ void __launch_bounds__(kThreads) pack(const Forward p, int) {
  ItemOfThread item;
  // The state comes first, where whole warps fall to it.
  const bool h_is_packed = p.operand_width > p.padded_inputs;
  if (h_is_packed && item.in_table(ceil_div(p.rows, kStateRows), p.padded_hidden)) {
    FirstStep(p, WholeRows<kStateRows>{item.line * kStateRows, item.column});
  } else if (item.in_table(1, p.padded_hidden)) {
    pack_biases(p, item.column);
  } else if (item.in_table(kGates * p.padded_hidden,
                           (p.padded_inputs + p.padded_hidden) / kPerPiece)) {
    pack_weights(p, item.line, item.column * kPerPiece);
  } else if (item.in_table(p.steps * p.rows, p.padded_inputs / kPerPiece)) {
    const Index position = item.line, k = item.column * kPerPiece;
    *pieces(p.operands + position * p.operand_width + k) =
        gather(p.x, position * p.inputs + k, p.inputs - k);
  } else if (item.in_table(p.steps + 1, p.rows)) {
    pack_boundary(p, item.line, item.column);
  } else if (p.transposed) {
    pack_transposed(p, item);
  }
}

// For a backward pass whose forward has not left them.
extern "C" __global__ void __launch_bounds__(kThreads) transpose(const Backward p, int) {
  pack_transposed(p, ItemOfThread());
}

// Fills `slots` with the biases and the input's products, at every position.
extern "C" __global__ void __launch_bounds__(tile::kThreads, 2) project(const Forward p, int) {
  const int positions = p.steps * p.rows;
  const tile::Origin origin(p);
  tile::Product<kGates> product(
      p, origin, p.weights, p.padded_inputs + p.padded_hidden, p.padded_inputs, positions,
      [&](int position) { return p.operands + Index{position} * p.operand_width; });
  tile::Sums<kSlots> sums = tile::biased_sums(p, origin);
  product.add_to(sums, p.padded_inputs, [](int gate) { return gate; });
  FASTRNN_UNROLL for (int i = 0; i < tile::kCells; ++i) {
    const int position = origin.warp_row + origin.row(i / 2), offset = i % 2 * 8;
    store_if((position < positions) & (origin.unit + offset < p.hidden),
             p.slots + Index{position} * p.hidden + origin.unit + offset, tile::slots_of(sums, i));
  }
}

// Adds up `bias_partials` in a fixed order. A block takes 8 units, whose partials fill whole
// sectors.
extern "C" __global__ void __launch_bounds__(kThreads) sum_biases(const Backward p, int) {
  constexpr int kUnits = 8, kParts = kThreads / kUnits;
  const int unit = blockIdx.x * kUnits + thread() % kUnits;
  Slots total{};
  auto add = [&](Slots part) {
    FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) total.values[s] += part.values[s];
  };
  for (int partial = thread() / kUnits; partial < p.partial_count && unit < p.hidden;
       partial += kParts) {
    add(p.bias_partials[Index{partial} * p.hidden + unit]);
  }
  auto& parts = shared_memory<Slots[kThreads]>();
  parts[thread()] = total;
  __syncthreads();  // a unit's first thread needs the others' parts
  if (thread() >= kUnits || unit >= p.hidden) return;
  FASTRNN_UNROLL for (int part = 1; part < kParts; ++part) add(parts[part * kUnits + thread()]);
  Stored* grads = p.grad_weights + kGates * p.hidden * (p.inputs + p.hidden) + unit;
  FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
    grads[gate * p.hidden] = total.values[gate];
    grads[(kGates + gate) * p.hidden] = total.values[Cell::hidden_slot(gate)];
  }
}

// cuBLAS might add partial sums in 16 bits if its result had 16, so it gives float32.
extern "C" __global__ void __launch_bounds__(kThreads) round_weight_sums(const Backward p, int) {
  const Index i = Index{blockIdx.x} * kThreads + thread();
  if (i < kGates * p.hidden * (p.inputs + p.hidden)) p.grad_weights[i] = p.weight_sums[i];
}

}  // namespace fastrnn::cuda
