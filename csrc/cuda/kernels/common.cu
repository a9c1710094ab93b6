// What runs before and after a time loop, whichever the route.
#include "cuda/kernels/units.cuh"

namespace fastrnn::cuda {

constexpr int kThreads = 256, kStateRows = 4, kBiasUnits = 8;

// What `pack` can fill, in the order of `Table` in `fastrnn/_kernels/cuda/route.py`.
enum Table { kState, kWeights, kInputs, kSavedInputs, kBoundaries, kTransposed, kCounters };

// Hands each thread one item of the wanted tables, which lie end to end.
class ItemOfThread {
 public:
  explicit FASTRNN_INLINE ItemOfThread(int wanted) : wanted_(wanted) {}

  // Whether this thread's item is in the next table. If so, it is at `line` and `column`.
  FASTRNN_INLINE bool is_in(Table table, Index lines, int columns) {
    if (!(wanted_ >> table & 1)) return false;
    if (index_ >= lines * columns) return index_ -= lines * columns, false;
    line = index_ / columns, column = index_ % columns;
    return true;
  }

  int line, column;

 private:
  int wanted_;
  Index index_ = Index{blockIdx.x} * kThreads + thread();
};

// Takes the caller's state over the first boundary.
FASTRNN_INLINE void pack_initial_state(const Forward& p, int first_row, int unit) {
  State states[kStateRows];
  Word reset[kStateRows] = {};
  FASTRNN_UNROLL for (int i = 0; i < kStateRows; ++i) {
    const Place place{p, first_row + i, unit};
    states[i] = fetch_initial_state(p, place);
    load_if(place.inside() & (p.reset != nullptr), reset[i], p.reset + position(p, 0, place.row));
  }
  FASTRNN_UNROLL for (int i = 0; i < kStateRows; ++i) {
    const Place place{p, first_row + i, unit};
    const State state = states[i].cross(reset[i]);
    if (p.saved_h) save_entering(p, place.at(0), state);
    if (!p.operands) continue;
    pack_state(p, place, 0, state.h);
    if (kCarries) store_if(place.inside(), place.in(p.carries), state.carry);
  }
}

FASTRNN_INLINE void pack_weights(const Forward& p, int line, int k) {
  const int unit = line % p.padded_hidden, from = line / p.padded_hidden * p.hidden + unit;
  const bool of_x = k < p.packed_inputs;
  const int depth = of_x ? p.inputs : p.hidden, first = of_x ? k : k - p.packed_inputs;
  *pieces(p.weights + Index{line} * (p.packed_inputs + p.padded_hidden) + k) = gather(
      of_x ? p.w_ih : p.w_hh, Index{from} * depth + first, unit < p.hidden ? depth - first : 0);
}

// Copies a piece of x into `operands` or `saved_h`, beside the h that enters the same step.
FASTRNN_INLINE void pack_input(const Forward& p, Stored* to, Index position, int k) {
  *pieces(to + position * (p.padded_inputs + p.padded_hidden) + k) =
      gather(p.x, position * p.inputs + k, p.inputs - k);
}

FASTRNN_INLINE void pack_boundary(const Forward& p, int boundary, int row) {
  const bool done = p.done && boundary > 0 && p.done[position(p, boundary - 1, row)];
  const bool reset = p.reset && boundary < p.steps && p.reset[position(p, boundary, row)];
  p.closed[Index{boundary} * p.rows + row] = done || reset;
}

FASTRNN_INLINE void pack_transposed(const Layer& p, int unit, int k) {
  const int first = k % p.padded_hidden;
  const Index from = k / p.padded_hidden * p.hidden + first;
  *pieces(p.transposed + Index{unit} * (kGates * p.padded_hidden) + k) =
      gather(p.w_hh, from * p.hidden + unit, unit < p.hidden ? p.hidden - first : 0, p.hidden);
}

// Fills the tables that have their bit in `wanted`. It rounds, pads and aligns what it copies.
extern "C" __global__ void __launch_bounds__(kThreads) pack(const Forward p, const int wanted) {
  const int lines = kGates * p.padded_hidden, positions = p.steps * p.rows;
  ItemOfThread item(wanted);
  if (item.is_in(kState, ceil_div(p.rows, kStateRows), p.padded_hidden)) {
    pack_initial_state(p, item.line * kStateRows, item.column);
  } else if (item.is_in(kWeights, lines, (p.packed_inputs + p.padded_hidden) / kPerPiece)) {
    pack_weights(p, item.line, item.column * kPerPiece);
  } else if (item.is_in(kInputs, positions, p.padded_inputs / kPerPiece)) {
    pack_input(p, p.operands, item.line, item.column * kPerPiece);
  } else if (item.is_in(kSavedInputs, positions, p.padded_inputs / kPerPiece)) {
    pack_input(p, p.saved_h, item.line, item.column * kPerPiece);
  } else if (item.is_in(kBoundaries, p.steps + 1, p.rows)) {
    pack_boundary(p, item.line, item.column);
  } else if (item.is_in(kTransposed, lines / kPerPiece, p.padded_hidden)) {
    pack_transposed(p, item.column, item.line * kPerPiece);  // neighbours read neighbours in w_hh
  } else if (item.is_in(kCounters, 1, p.teams)) {
    p.counters[item.column * kCounterStride] = 0;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) clear_counters(const Backward p) {
  const int team = blockIdx.x * kThreads + thread();
  if (team < p.teams) p.counters[team * kCounterStride] = 0;
}

// Adds up `bias_partials` in a fixed order. A block takes 8 units, whose partials fill whole
// sectors.
FASTRNN_INLINE void sum_biases(const Backward& p) {
  constexpr int kParts = kThreads / kBiasUnits;
  const int unit = blockIdx.x * kBiasUnits + thread() % kBiasUnits;
  Slots total{};
  auto add = [&](Slots part) {
    FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) total.values[s] += part.values[s];
  };
  for (int partial = thread() / kBiasUnits; partial < p.partial_count && unit < p.hidden;
       partial += kParts) {
    add(p.bias_partials[Index{partial} * p.hidden + unit]);
  }
  auto& parts = shared_memory<Slots[kThreads]>();
  parts[thread()] = total;
  __syncthreads();  // a unit's first thread needs the others' parts
  if (thread() >= kBiasUnits || unit >= p.hidden) return;
  FASTRNN_UNROLL for (int part = 1; part < kParts; ++part) add(parts[part * kBiasUnits + thread()]);
  Stored* grads = p.grad_weights + kGates * p.hidden * (p.inputs + p.hidden) + unit;
  FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
    grads[gate * p.hidden] = total.values[gate];
    grads[(kGates + gate) * p.hidden] = total.values[Cell::hidden_slot(gate)];
  }
}

// Moves a line of `weight_sums` into the gradients of w_ih and w_hh, and rounds it to their dtype.
FASTRNN_INLINE void split_weight_sums(const Backward& p, int line) {
  const float* sums = p.weight_sums + Index{line} * (p.padded_inputs + p.padded_hidden);
  Stored* of_x = p.grad_weights + line * p.inputs;
  Stored* of_h = p.grad_weights + kGates * p.hidden * p.inputs + line * p.hidden;
  for (int k = thread(); k < p.inputs; k += kThreads) of_x[k] = sums[k];
  for (int k = thread(); k < p.hidden; k += kThreads) of_h[k] = sums[p.padded_inputs + k];
}

// The first blocks take the biases. Each of any others takes a line of `weight_sums`.
extern "C" __global__ void __launch_bounds__(kThreads) finish_gradients(const Backward p) {
  const int line = int(blockIdx.x) - ceil_div(p.hidden, kBiasUnits);
  line < 0 ? sum_biases(p) : split_weight_sums(p, line);
}

}  // namespace fastrnn::cuda
