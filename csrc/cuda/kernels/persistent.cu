// One launch for the whole sequence, for H up to 128.
//
// A block takes 8 rows. Each warp keeps 16 units' recurrent weights in registers, for every gate,
// so a thread has all it needs for the cells of 2 units in 2 rows, and their carries never leave
// it.
#include "cuda/kernels/resident.cuh"
#include "cuda/kernels/tile.cuh"
#include "cuda/kernels/units.cuh"

namespace fastrnn::cuda::persistent {

constexpr int kCells = 4, kThreads = threads(kHidden);

FASTRNN_INLINE int local_row(int cell) { return lane_t() * 2 + cell % 2; }

FASTRNN_INLINE Place place_of(const Layer<Stored>& p, int cell) {
  const int unit = warp() * kMmaUnits + lane_g() + cell / 2 * 8;
  return {p, int(blockIdx.x) * kRows + local_row(cell), unit};
}

// Fills `slots` with the biases and the input's products, at every position.
extern "C" __global__ void __launch_bounds__(tile::kThreads, 1)
    persistent_project(const Forward<Stored> p, int) {
  const int positions = p.steps * p.rows;
  const tile::Corner corner(p.hidden);
  const tile::Operands<kGates> x(corner, p.w_ih, p.hidden, p.inputs, [&](int position) {
    return position < positions ? p.x + Index{position} * p.inputs : nullptr;
  });
  tile::Sums<kSlots> sums;
  tile::stream<kGates>(
      x.chunks(), [&](int chunk, Piece* stage) { x.copy(chunk, stage); },
      [&](int, Piece* stage) { sums.add<kGates>(stage, [](int gate) { return gate; }); });

  Slots slots[tile::kSums];
  FASTRNN_UNROLL for (int i = 0; i < tile::kSums; ++i) {
    slots[i] = sums.plus(fetch_biases(p, corner.unit(i)), i);
  }
  FASTRNN_UNROLL for (int i = 0; i < tile::kSums; ++i) {
    if (corner.row(i) >= positions || corner.unit(i) >= p.hidden) continue;
    p.slots[Index{corner.row(i)} * p.hidden + corner.unit(i)] = slots[i];
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    persistent_forward(const Forward<Stored> p, int) {
  Weights<> weights[kGates];
  FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
    weights[gate].load(p.w_hh + gate * p.hidden * p.hidden, p.hidden, p.hidden);
  }
  State states[kCells];
  FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) states[i] = fetch_state(p, place_of(p, i), 0);

  for (int step = 0; step < p.steps; ++step) {
    const Board board = Board::of(step);
    Slots slots[kCells];  // asked for now, they arrive during the product
    bool open[kCells];
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      const Place at = place_of(p, i);
      board.put(local_row(i), at.unit, states[i].h);
      slots[i] = at.get_slots(step);
      open[i] = at.is_open(step + 1);
    }
    __syncthreads();  // each warp needs every warp's units of h

    float sums[kGates][kCells] = {};
    FASTRNN_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      const Piece h = board.get(slab);
      FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
        weights[gate].multiply(sums[gate], slab, h);
      }
    }
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
        slots[i].values[Cell::hidden_slot(gate)] += weights[gate].unscale(sums[gate][i]);
      }
      states[i] = advance(p, place_of(p, i), step, slots[i], states[i]).cross(open[i]);
    }
  }
  FASTRNN_UNROLL for (int i = 0; i < kCells; ++i)
      store_state(p, place_of(p, i), p.steps, states[i]);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    persistent_backward(const Backward<Stored> p, int) {
  Weights<> weights[kGates];
  FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
    weights[gate].load(p.w_hh_transposed + gate * p.hidden, p.hidden, kGates * p.hidden);
  }
  State grads[kCells];
  Saved saved[kCells];
  Slots totals[kCells / 2] = {};  // of each unit, over this thread's rows and every step
  FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
    const Place at = place_of(p, i);
    grads[i] = fetch_final_gradient(p, at).cross(at.is_open(p.steps));
    saved[i] = fetch_saved(p, at, p.steps - 1);
  }

  for (int step = p.steps - 1; step >= 0; --step) {
    bool open[kCells];
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      const Place at = place_of(p, i);
      grads[i].carry = retreat(p, at, step, saved[i], grads[i]);
      FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
        const float grad = saved[i].slots.values[Cell::hidden_slot(gate)];
        Board::of(step, kGates, gate).put(local_row(i), at.unit, grad);
      }
      FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) {
        totals[i / 2].values[s] += saved[i].slots.values[s];
      }
      if (step) saved[i] = fetch_saved(p, at, step - 1);  // arrives during the product
      open[i] = at.is_open(step);
    }
    __syncthreads();  // each warp needs every warp's units of the gates' gradients

    float sums[kGates][kCells] = {};
    FASTRNN_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
        weights[gate].multiply(sums[gate], slab, Board::of(step, kGates, gate).get(slab));
      }
    }
    FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
      float grad_h = 0.0f;
      FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
        grad_h += weights[gate].unscale(sums[gate][i]);
      }
      grads[i] = State{grad_h, grads[i].carry}.cross(open[i]);
    }
  }
  FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
    store_initial_gradient(p, place_of(p, i), grads[i]);
  }
  FASTRNN_UNROLL for (int i = 0; i < kCells; i += 2) {
    const Place at = place_of(p, i);
    const Index share = Index{at.row / 2} * 2 * kGates * p.hidden + at.unit;
    FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
      const float* total = totals[i / 2].values;
      at.put(p.bias_shares, share + gate * p.hidden, total[gate]);
      at.put(p.bias_shares, share + (kGates + gate) * p.hidden, total[Cell::hidden_slot(gate)]);
    }
  }
}

}  // namespace fastrnn::cuda::persistent
