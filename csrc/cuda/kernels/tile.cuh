// A block's product of packed weights with packed rows, which stream through shared memory.
//
//   a block:  32 units of every gate, by 64 rows
//   a warp:   16 units of every gate, by 32 rows
//   a thread: 2 units of every gate, by 8 rows
//
// The operands are rounded, padded and aligned, so the loop only copies and multiplies.
#pragma once

#include "cuda/kernels/problem.h"

namespace fastrnn::cuda::tile {

constexpr int kBlockUnits = 32, kBlockRows = 64, kThreads = 128, kRowTiles = 4;
static_assert(kThreads == 4 * kBlockUnits, "the block copies a slab of 32 lines at a time");

// Where this block and thread lie: a `Layout` of step.cuh. Blocks that share their rows run side by
// side.
struct Origin {
  static constexpr int kRows = 2 * kRowTiles, kUnits = 2, kWarpRows = kBlockRows / 2;
  int block_row, block_unit, warp_row, unit;

  explicit FASTRNN_INLINE Origin(const Layer& p)
      : block_row(blockIdx.x / (p.padded_hidden / kBlockUnits) * kBlockRows),
        block_unit(blockIdx.x % (p.padded_hidden / kBlockUnits) * kBlockUnits),
        warp_row(block_row + warp() / 2 * kWarpRows),
        unit(block_unit + warp() % 2 * kMmaWide + lane_g()) {}

  static FASTRNN_INLINE int row(int i) { return lane_t() * 2 + i / 2 * kMmaNarrow + i % 2; }

  // Counts the sets of rows that threads have.
  FASTRNN_INLINE int row_set() const { return warp_row / kRows + lane_t(); }
};

constexpr int kCells = Origin::kRows * Origin::kUnits;

template <int kCount>
struct Sums {
  float values[kCount][kRowTiles][4] = {};

  FASTRNN_INLINE float& operator()(int slot, int cell) {
    return values[slot][cell / 4][cell % 2 * 2 + cell / 2 % 2];
  }
};

// Sums that start from the biases.
FASTRNN_INLINE Sums<kSlots> biased_sums(const Forward& p, Origin origin) {
  Sums<kSlots> sums;
  FASTRNN_UNROLL for (int cell = 0; cell < kCells; ++cell) {
    const Slots biases = p.biases[origin.unit + cell % 2 * 8];
    FASTRNN_UNROLL for (int slot = 0; slot < kSlots; ++slot) sums(slot, cell) = biases.values[slot];
  }
  return sums;
}

FASTRNN_INLINE Slots slots_of(Sums<kSlots>& sums, int cell) {
  Slots slots;
  FASTRNN_UNROLL for (int slot = 0; slot < kSlots; ++slot) slots.values[slot] = sums(slot, cell);
  return slots;
}

// `kGroups` groups of weights, one for each gate or one in all, `kSlabs` slabs to a stage.
template <int kGroups, int kSlabs = 1>
class Product {
 public:
  // `weights` is [groups * H', stride], and `row_at(row)` is one of the `rows`.
  template <class RowAt>
  FASTRNN_INLINE Product(const Layer& p, Origin origin, Stored* weights, int stride, int depth,
                         int rows, RowAt row_at)
      : chunks_(depth / kDepth) {
    const int line = thread() / 4;
    FASTRNN_UNROLL for (int i = 0; i < kParts; ++i) {
      // A row past the last repeats it, and its sums are dropped.
      const int row = origin.block_row + (i - kGroups) * kBlockUnits + line;
      const Index unit = i * p.padded_hidden + origin.block_unit + line;
      Stored* first = i < kGroups ? weights + unit * stride : row_at(row < rows ? row : rows - 1);
      sources_[i] = pieces(first) + lane_t();
    }
    FASTRNN_UNROLL for (int chunk = 0; chunk < kStages - 1; ++chunk) copy(chunk);
  }

  // Goes on to `depth`, adding each group's product into the slot `slot_of(group)`.
  template <int kCount, class SlotOf>
  FASTRNN_INLINE void add_to(Sums<kCount>& sums, int depth, SlotOf slot_of) {
    FASTRNN_KEEP_LOOP for (; chunk_ < depth / kDepth; ++chunk_) {
      wait_for_copies_except<kStages - 2>();
      __syncthreads();  // this chunk has landed for everyone, and the last one's stage is free
      copy(chunk_ + kStages - 1);
      FASTRNN_UNROLL for (const auto& slab : stage(chunk_)) {
        Piece rows[kRowTiles];
        FASTRNN_UNROLL for (int j = 0; j < kRowTiles; ++j) {
          rows[j] = load_matrices(slab[kGroups + warp() / 2] + j * kWarp +
                                  swizzled(lane() % 8, lane() / 8));
        }
        FASTRNN_UNROLL for (int group = 0; group < kGroups; ++group) {
          WideSlab units;
          FASTRNN_UNROLL for (int i = 0; i < 2; ++i) {
            const int line = warp() % 2 * kMmaWide + lane() % kMmaWide;
            units.halves[i] = load_matrices(slab[group] + swizzled(line, 2 * i + lane() / 16));
          }
          FASTRNN_UNROLL for (int j = 0; j < kRowTiles; ++j) {
            multiply_slab(sums.values[slot_of(group)][j], units, rows[j]);
          }
        }
      }
    }
  }

 private:
  static constexpr int kDepth = kSlabs * kPerSlab, kParts = kGroups + kBlockRows / kBlockUnits;
  // In 48 KiB, so that two blocks fit a multiprocessor of an RTX card.
  static constexpr int kStages = kSlabs * kParts > 3 ? 4 : 8;

  using Stage = Piece[kSlabs][kParts][kThreads];

  // Where a piece of one of 32 lines lies, so that 8 lines' pieces share no bank.
  static FASTRNN_INLINE int swizzled(int line, int piece) {
    return line * 4 + (piece ^ line / 2 % 4);
  }

  static FASTRNN_INLINE Stage& stage(unsigned chunk) {
    return shared_memory<Stage[kStages]>()[chunk % kStages];
  }

  FASTRNN_INLINE void copy(int chunk) {
    FASTRNN_UNROLL for (int i = 0; i < kSlabs * kParts; ++i) {
      const int slab = i % kSlabs, part = i / kSlabs;
      Piece* to = &stage(chunk)[slab][part][swizzled(thread() / 4, lane_t())];
      if (chunk < chunks_) start_copy(to, opaque(sources_[part]) + slab * 4);
    }
    FASTRNN_UNROLL for (const Piece*& source : sources_) source += kSlabs * 4;
    end_group_of_copies();
  }

  int chunk_ = 0, chunks_;
  const Piece* sources_[kParts];
};

}  // namespace fastrnn::cuda::tile
