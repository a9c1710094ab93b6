// A block's product of weights with rows, whose operands stream through shared memory.
//
//   a stage:  [gates * 32 units, then 64 rows][128 bytes of depth]
//   a warp:   16 units of every gate, by 16 rows
#pragma once

#include "cuda/kernels/numerics.cuh"

namespace fastrnn::cuda::tile {

constexpr int kPieces = kLineBytes / sizeof(Piece);  // in a line
constexpr int kDepth = kPieces * kPerPiece;          // of a stage
constexpr int kWarpsAcross = kUnits / kMmaUnits;
constexpr int kRowTiles = kRows / kMmaRows / (kThreads / kWarp / kWarpsAcross);  // of a warp
constexpr int kSums = 4 * kRowTiles;                                             // of a thread
static_assert(kThreads / kPieces == kUnits, "the block copies one gate's lines at a time");

// Where this block and thread lie.
struct Corner {
  int first_row, first_unit;

  explicit FASTRNN_INLINE Corner(int hidden)
      : first_row(blockIdx.x / ceil_div(hidden, kUnits) * kRows),
        first_unit(blockIdx.x % ceil_div(hidden, kUnits) * kUnits) {}

  static FASTRNN_INLINE int warp_unit() { return warp() % kWarpsAcross * kMmaUnits; }
  static FASTRNN_INLINE int warp_row() { return warp() / kWarpsAcross * kRowTiles * kMmaRows; }

  // Of this thread's sum `i`.
  FASTRNN_INLINE int unit(int i) const {
    return first_unit + warp_unit() + lane_g() + i / 2 % 2 * 8;
  }
  FASTRNN_INLINE int row(int i) const {
    return first_row + warp_row() + i / 4 * kMmaRows + lane_t() * 2 + i % 2;
  }
};

// Odd lines swap their halves, so that the two lines which a quarter warp reads share no bank.
FASTRNN_INLINE Piece& piece_of(Piece* stage, int line, int piece) {
  return stage[line * kPieces + (piece ^ line % 2 * 4)];
}

// The lines of both operands that this thread copies a piece of.
template <int kGates>
class Operands {
 public:
  // `weights` is [gates * units, depth]. `row_at(row)` gives a row's address, or null for zeros.
  template <class RowAt>
  FASTRNN_INLINE Operands(Corner corner, const Stored* weights, int units, int depth, RowAt row_at)
      : depth_(depth), gate_stride_(Index{units} * depth) {
    const int unit = corner.first_unit + line();
    weights_ = unit < units ? weights + Index{unit} * depth : nullptr;
    FASTRNN_UNROLL for (int i = 0; i < kRows / kUnits; ++i) {
      rows_[i] = row_at(corner.first_row + i * kUnits + line());
    }
  }

  FASTRNN_INLINE int chunks() const { return ceil_div(depth_, kDepth); }

  FASTRNN_INLINE void copy(int chunk, Piece* stage) const {
    const int piece = threadIdx.x % kPieces, k = chunk * kDepth + piece * kPerPiece;
    FASTRNN_UNROLL for (int i = 0; i < kGates + kRows / kUnits; ++i) {
      const Stored* data = i >= kGates ? rows_[i - kGates]
                           : weights_  ? weights_ + i * gate_stride_
                                       : nullptr;
      const Line from{data, data ? depth_ : 0};
      Piece& to = piece_of(stage, i * kUnits + line(), piece);
      if (from.is_whole(k)) {
        start_copy(&to, from.whole(k));
      } else {
        to = from.gather(k);
      }
    }
  }

 private:
  static FASTRNN_INLINE int line() { return threadIdx.x / kPieces; }

  int depth_;
  Index gate_stride_;
  const Stored* weights_;
  const Stored* rows_[kRows / kUnits];
};

template <int kCount>
struct Sums {
  float values[kCount][kRowTiles][4] = {};

  FASTRNN_INLINE float& operator()(int slot, int i) { return values[slot][i / 4][i % 4]; }

  // This thread's sums `i`, added to `start`.
  FASTRNN_INLINE Slots plus(Slots start, int i) {
    FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) start.values[s] += (*this)(s, i);
    return start;
  }

  // Adds each gate's product over one stage into `slot_of(gate)`.
  template <int kGates, class SlotOf>
  FASTRNN_INLINE void add(Piece* stage, SlotOf slot_of) {
    FASTRNN_UNROLL for (int slab = 0; slab < kPieces / 4; ++slab) {
      auto mine = [&](int line) {
        return ready(piece_of(stage, line + lane_g(), 4 * slab + lane_t()));
      };
      Piece rows[kRowTiles];
      FASTRNN_UNROLL for (int j = 0; j < kRowTiles; ++j) {
        rows[j] = mine(kGates * kUnits + Corner::warp_row() + j * kMmaRows);
      }
      FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
        const int line = gate * kUnits + Corner::warp_unit();
        const Piece upper = mine(line), lower = mine(line + 8);
        FASTRNN_UNROLL for (int j = 0; j < kRowTiles; ++j) {
          multiply_slab(values[slot_of(gate)][j], upper, lower, rows[j]);
        }
      }
    }
  }
};

// Calls `use(chunk, stage)` for each chunk in turn, while `copy(chunk, stage)` runs ahead.
template <int kGates, class Copy, class Use>
FASTRNN_INLINE void stream(int chunks, Copy copy, Use use) {
  auto stage = [](int chunk) {
    return shared_memory() + chunk % kStages * (kGates * kUnits + kRows) * kPieces;
  };
  for (int chunk = 1 - kStages; chunk < chunks; ++chunk) {
    if (chunk >= 0) {
      wait_for_copies_except<kStages - 2>();
      __syncthreads();  // this chunk has landed for everyone, and the last one's stage is free
    }
    if (const int ahead = chunk + kStages - 1; ahead < chunks) copy(ahead, stage(ahead));
    end_group_of_copies();
    if (chunk >= 0) use(chunk, stage(chunk));
  }
}

}  // namespace fastrnn::cuda::tile
