// A member's forward products, from the caller's own arrays: nothing is packed beforehand.
//
// The warps share out the member's lines, and then the depth, into `kSplits` parts. Rows pass
// through registers, where they are rounded, into a tile. The parts of each sum meet in shared
// memory, and are added in a fixed order.
#pragma once

#include "cuda/kernels/weights.cuh"

namespace fastrnn::cuda::team {

constexpr int kSplits = kWarps * kWarpLines / kLines;

FASTRNN_INLINE int split() { return warp() % kSplits; }
FASTRNN_INLINE int first_line() { return warp() / kSplits * kWarpLines + lane_g() * 4; }

// A thread has `kCells` cells in a tile, all of one unit. A small tile leaves some warps with none.
constexpr int kCellStride = kThreads / kUnits, kCells = ceil_div(kRows, kCellStride);

FASTRNN_INLINE int cell_row(int i) { return thread() / kUnits + i * kCellStride; }
FASTRNN_INLINE bool has_cells() { return kCellStride <= kRows || cell_row(0) < kRows; }

// The product with w_ih or w_hh, of which a warp holds `kSlabs` slabs. If `kAligned`, the weights'
// lines and the rows begin at multiples of 16 bytes, and consist of whole pieces.
template <int kSlabs, bool kAligned>
class Product {
 public:
  static constexpr int kDepth = kSplits * kSlabs * kPerSlab;
  static constexpr int kStride = tile_stride(kSplits * kSlabs), kTilePieces = kRows * kStride;

  // The row of a tile that this thread fetches a part of.
  static FASTRNN_INLINE int row() { return thread() / kRowThreads; }

  // Takes the columns from `first` on, of matrices that have `columns`.
  FASTRNN_INLINE Product(Piece* tile, int columns, int first = 0)
      : tile_(tile), columns_(columns), first_(first) {}

  FASTRNN_INLINE void load_weights(const Layer& p, Member member, const Stored* weights) {
    const int k = first_ + split() * kSlabs * kPerSlab + lane_t() * kPerPiece;
    weights_.template load<kAligned>([&](int slab, Piece(&lines)[4]) {
      FASTRNN_UNROLL for (int i = 0; i < 4; ++i) {
        const int gate = i % kLinesPerUnit;
        const int unit = member.first_unit + first_line() / kLinesPerUnit + i / kLinesPerUnit;
        const Stored* line = opaque(weights + (Index{gate * p.hidden + unit} * columns_ + k));
        const int count = (gate < kGates && unit < p.hidden ? columns_ - k : 0) - slab * kPerSlab;
        if constexpr (kAligned) {
          load_fresh_if(count > 0, lines[i], reinterpret_cast<const Piece*>(line) + slab * 4);
          lines[i] = rounded(lines[i]);
        } else {
          lines[i] = gather(line, slab * kPerSlab, count);
        }
      }
    });
  }

  // Starts to load this thread's `row()` from a line of an array. An unwanted row reads as zeros.
  FASTRNN_INLINE void fetch(bool wanted, const Stored* array, int line) {
    const int k = first_ + thread() % kRowThreads * kPerChunk, count = wanted ? columns_ - k : 0;
    const Chunk* from =
        reinterpret_cast<const Chunk*>(opaque(array + (Index{line} * columns_ + k)));
    FASTRNN_UNROLL for (int i = 0; i < kChunks; ++i) {
      fetched_[i] = {};
      load_fresh_if(is_in_tile(i) & (i * kRowThreads * kPerChunk < count), fetched_[i],
                    from + i * kRowThreads);
    }
  }

  // Puts the fetched row into the tile, or zeros if `closed`.
  FASTRNN_INLINE void put(bool closed = false) const {
    const int own = opaque(row() * kStride * kPerPiece / kPerChunk + thread() % kRowThreads);
    Chunk* to = reinterpret_cast<Chunk*>(tile_) + own;
    const Word mask = opaque(closed ? 0 : ~0);
    FASTRNN_UNROLL for (int i = 0; i < kChunks; ++i) {
      if (is_in_tile(i)) to[i * kRowThreads] = masked(rounded(fetched_[i]), mask);
    }
  }

  FASTRNN_INLINE void add_to(Sums& sums) const {
    weights_.multiply(sums, tile_, kStride, split() * kSlabs);
  }

 private:
  // What one load brings. Neighbouring threads take neighbouring chunks.
  using Chunk = typename Choose<kAligned, Piece, Stored>::Type;
  static constexpr int kPerChunk = sizeof(Chunk) / sizeof(Stored), kRowThreads = kThreads / kRows;
  static constexpr int kRowChunks = kDepth / kPerChunk, kChunks = ceil_div(kRowChunks, kRowThreads);

  static FASTRNN_INLINE bool is_in_tile(int i) {
    return (i + 1) * kRowThreads <= kRowChunks || thread() % kRowThreads < kRowChunks % kRowThreads;
  }

  // In tf32 a mask costs nothing, since rounding ends with one.
  static FASTRNN_INLINE Chunk masked(Chunk chunk, Word mask) {
    if constexpr (kAligned) {
      FASTRNN_UNROLL for (Word& word : chunk.words) word &= mask;
      return chunk;
    } else {
      return mask ? chunk : Chunk{};
    }
  }

  Piece* tile_;
  int columns_, first_;
  Weights<kSlabs> weights_;
  Chunk fetched_[kChunks];
};

using InputProduct = Product<FASTRNN_INPUT_SLABS, FASTRNN_ALIGNED_INPUTS>;

// Every warp's sums, on their way to the cells. The input's product and then the state's are added
// into one `Sums`, and each is followed by a call here.
class Parts {
 public:
  // Takes out the sums that a cell keeps apart from the state's, as a GRU does for one gate.
  FASTRNN_INLINE void after_inputs(Sums& sums) {
    FASTRNN_UNROLL for (int j = 0; j < 4 * Sums::kCount; ++j) {
      const int i = j / 4, line = j % 4;
      if (moves_by(line)) own(i).values[line] = sums.at(i, line), sums.at(i, line) = 0.0f;
    }
  }

  FASTRNN_INLINE void after_state(Sums& sums) {
    FASTRNN_UNROLL for (int j = 0; j < 4 * Sums::kCount; ++j) {
      const int i = j / 4, line = j % 4;
      if (!kSplitsProducts && line == 0) own(i) = sums.of_row(i);
      if (kSplitsProducts && line % kLinesPerUnit < kGates) {
        own(i).values[line + moves_by(line)] = sums.at(i, line);
      }
    }
  }

  FASTRNN_INLINE void add_to(Slots& slots, int cell) const {
    FASTRNN_UNROLL for (const auto& part : parts_) {
      const auto* units = reinterpret_cast<const Floats<kLinesPerUnit>*>(part[cell_row(cell)]);
      const auto [sums] = units[thread() % kUnits];
      FASTRNN_UNROLL for (int s = 0; s < kSlots; ++s) slots.values[s] += sums[s];
    }
  }

 private:
  // From a line's slot for the input's product to its slot for the state's.
  static constexpr int moves_by(int line) {
    const int gate = line % kLinesPerUnit;
    return gate < kGates ? Cell::hidden_slot(gate) - gate : 0;
  }

  FASTRNN_INLINE Floats<4>& own(int i) { return parts_[split()][Sums::row(i)][first_line() / 4]; }

  Floats<4> parts_[kSplits][kRows][kLines / 4 + 1];  // one more, to spread the rows over the banks
};

// Fills a member's units of `slots` with the biases and the input's products, at `count` positions,
// which `position_of` lists. A deeper input than the registers can hold takes several sweeps.
template <class PositionOf>
FASTRNN_INLINE void project_inputs(const Forward& p, Member member, Piece* tile, Parts& parts,
                                   int count, PositionOf position_of) {
  const Slots biases = summed_biases(p, member.unit());
  FASTRNN_KEEP_LOOP for (int k = 0; k < p.inputs; k += InputProduct::kDepth) {
    InputProduct x(tile, p.inputs, k);
    auto fetch = [&](int first) {
      x.fetch(first + x.row() < count, p.x, position_of(first + x.row()));
    };
    fetch(0);
    x.load_weights(p, member, p.w_ih);
    x.put();
    FASTRNN_KEEP_LOOP for (int first = 0; first < count; first += kRows) {
      __syncthreads();  // the tile is whole, and the last one's parts have been read
      fetch(first + kRows);
      Slots slots[kCells], *places[kCells];
      bool inside[kCells];
      FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
        inside[i] = has_cells() & (first + cell_row(i) < count) & (member.unit() < p.hidden);
        places[i] = p.slots + (Index{position_of(first + cell_row(i))} * p.hidden + member.unit());
        slots[i] = biases;
        load_if(inside[i] & (k > 0), slots[i], places[i]);
      }
      Sums sums;
      x.add_to(sums);
      parts.after_inputs(sums), parts.after_state(sums);
      __syncthreads();  // the parts are whole, and the tile has been read
      x.put();
      FASTRNN_UNROLL for (int i = 0; i < kCells; ++i) {
        if (has_cells()) parts.add_to(slots[i], i);
        store_if(inside[i], places[i], slots[i]);
      }
    }
  }
}

}  // namespace fastrnn::cuda::team
