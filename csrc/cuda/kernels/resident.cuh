// The `Product`s of resident.cu: a warp's weights lie in its registers, as tensor cores take them.
//
// `kOperands` is 1 where all gates multiply h, and G where each multiplies its own gradient.
#pragma once

#include "cuda/kernels/persistent.cuh"

namespace fastrnn::cuda::persistent {

constexpr int kSlabs = kHidden / kPerSlab;

// Rows take the narrow side of the `mma`, so that a batch spreads over many multiprocessors. A
// thread's sums are all that the cells of 2 units in 2 rows need.
struct MmaCells {
  static constexpr int kBlockRows = kMmaNarrow, kRows = 2, kUnits = 2, kCells = 4;

  static FASTRNN_INLINE int first_row() { return lane_t() * 2; }
  static FASTRNN_INLINE int first_unit() { return warp() * kMmaWide + lane_g(); }

  // Adds the gates' sums up, if there is one product for all.
  template <int kProducts>
  static FASTRNN_INLINE void collect(float (&products)[kProducts][kCells], int gate, int cell,
                                     float sum) {
    products[gate % kProducts][cell] = gate < kProducts ? sum : products[0][cell] + sum;
  }

  // One gate's weights.
  template <class Problem>
  static FASTRNN_INLINE void load(const Problem& p, int gate, WideSlab (&slabs)[kSlabs]) {
    auto piece = [&](int unit, int slab) {
      return pieces(weights_line(p, gate, unit))[4 * slab + lane_t()];
    };
    FASTRNN_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      slabs[slab] = WideSlab::of_lines(piece(first_unit(), slab), piece(first_unit() + 8, slab));
    }
  }
};

template <int kOperands>
class PlainProduct : public MmaCells {
 public:
  template <class Problem>
  explicit FASTRNN_INLINE PlainProduct(const Problem& p) {
    FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) load(p, gate, weights_[gate]);
  }

  FASTRNN_INLINE void put(int step, const float (&operands)[kOperands][kCells]) const {
    FASTRNN_UNROLL for (int i = 0; i < kOperands * kCells; ++i) {
      const unsigned row = first_row() + i % 2, unit = first_unit() + i / 2 % 2 * 8;
      Piece& piece = at(step, i / kCells, unit / kPerSlab, row, unit % kPerSlab / kPerPiece);
      reinterpret_cast<Stored*>(&piece)[unit % kPerPiece] =
          Precision::round(operands[i / kCells][i % kCells]);
    }
  }

  template <int kProducts>
  FASTRNN_INLINE void multiply(int step, float (&products)[kProducts][kCells]) const {
    __syncthreads();  // each warp needs every warp's units
    float sums[kGates][kCells] = {};
    FASTRNN_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      Piece rows;
      FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
        if (gate < kOperands) rows = at(step, gate, slab, lane_g(), lane_t());
        multiply_slab(sums[gate], weights_[gate][slab], rows);
      }
    }
    FASTRNN_UNROLL for (int i = 0; i < kGates * kCells; ++i) {
      collect(products, i / kCells, i % kCells, sums[i / kCells][i % kCells]);
    }
  }

 private:
  // A warp puts into four pairs of rows at once. The xor gives each pair its own banks.
  static FASTRNN_INLINE Piece& at(unsigned step, int gate, int slab, unsigned row, int piece) {
    auto& operands = shared_memory<Piece[2][kOperands][kSlabs][kWarp]>();
    return operands[step % 2][gate][slab][(row * 4 + piece) ^ row / 2 * 2];
  }

  WideSlab weights_[kGates][kSlabs];
};

// A power of two that brings some values into float16's range, the largest into [2^14, 2^15).
// Those down to 2^-28 of the largest then keep all of tf32's bits, which are as many as float16's.
struct Scale {
  float largest = 0x1p-112f;  // a floor that keeps both powers normal floats

  FASTRNN_INLINE void include(float value) { largest = fmaxf(largest, fabsf(value)); }

  // Of the lanes whose numbers differ only in the bits from `lowest` up.
  FASTRNN_INLINE void include_lanes(int lowest) {
    FASTRNN_UNROLL for (int bit = lowest; bit < kWarp; bit *= 2) include(exchange(largest, bit));
  }

  FASTRNN_INLINE float factor() const { return __uint_as_float((254u << 23) - inverse_bits()); }
  FASTRNN_INLINE float inverse() const { return __uint_as_float(inverse_bits()); }

 private:
  FASTRNN_INLINE Word inverse_bits() const {
    return (__float_as_uint(largest) & 0xffu << 23) - (14u << 23);
  }
};

// tf32 by way of float16, in half the registers and half the `mma`s: an LSTM of 128 would otherwise
// fill the register file. A warp scales each gate's weights once, and the block scales each row at
// each step. So gradients, and a state of any size, lose nothing to float16's range.
template <int kOperands>
class ScaledHalfProduct : public MmaCells {
 public:
  template <class Problem>
  explicit FASTRNN_INLINE ScaledHalfProduct(const Problem& p) {
    // Unrolled, every gate's loads would start at once, and spill. Registers take no index at run
    // time, so the gates enter at the end and move up.
    FASTRNN_KEEP_LOOP for (int gate = 0; gate < kGates; ++gate) {
      FASTRNN_UNROLL for (int i = 1; i < kGates; ++i) gates_[i - 1] = gates_[i];
      WideSlab slabs[kSlabs];
      load(p, gate, slabs);
      gates_[kGates - 1] = narrow(slabs);
    }
  }

  // With two barriers a step, one buffer is enough.
  FASTRNN_INLINE void put(int, const float (&operands)[kOperands][kCells]) {
    Shared& shared = shared_memory<Shared>();
    auto value = [&](int row, int i) { return operands[i / 2][i % 2 * kRows + row]; };
    FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) {
      Scale scale;
      FASTRNN_UNROLL for (int i = 0; i < 2 * kOperands; ++i) scale.include(value(row, i));
      scale.include_lanes(4);
      if (lane_g() == 0) shared.largest[first_row() + row][warp()] = scale.largest;
    }
    __syncthreads();  // a row's scale depends on every warp's units
    FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) {
      Scale scale;
      FASTRNN_UNROLL for (float each : shared.largest[first_row() + row]) scale.include(each);
      row_inverses_[row] = scale.inverse();
      FASTRNN_UNROLL for (int i = 0; i < 2 * kOperands; ++i) {
        Pair* line = shared.line(i / 2, warp(), first_row() + row);
        reinterpret_cast<unsigned short*>(line)[lane_g() + i % 2 * 8] =
            round_to_float16(scale.factor() * Precision::round(value(row, i)));
      }
    }
  }

  template <int kProducts>
  FASTRNN_INLINE void multiply(int, float (&products)[kProducts][kCells]) const {
    __syncthreads();  // each warp needs every warp's units
    float sums[kGates][kCells] = {};
    FASTRNN_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      Pair rows;
      FASTRNN_UNROLL for (int gate = 0; gate < kGates; ++gate) {
        if (gate < kOperands) rows = shared_memory<Shared>().line(gate, slab, lane_g())[lane_t()];
        mma_float16(sums[gate], gates_[gate].slabs[slab].words, rows.words);
      }
    }
    FASTRNN_UNROLL for (int i = 0; i < kGates * kCells; ++i) {
      const int gate = i / kCells, cell = i % kCells;
      collect(products, gate, cell,
              sums[gate][cell] * gates_[gate].inverse * row_inverses_[cell % kRows]);
    }
  }

 private:
  struct alignas(8) Pair {
    Word words[2];
  };

  // A slab is the 16 units of one warp.
  struct alignas(16) Shared {
    float largest[kBlockRows][kSlabs];
    Pair lines[kOperands][kSlabs][kBlockRows][4];

    // The xor gives the four rows that a warp puts at once their own banks.
    FASTRNN_INLINE Pair* line(int gate, int slab, unsigned row) {
      return lines[gate][slab][row ^ row / 4];
    }
  };

  struct Gate {
    Piece slabs[kSlabs];
    float inverse;
  };

  static FASTRNN_INLINE Gate narrow(const WideSlab (&slabs)[kSlabs]) {
    auto weight = [&](int i) {
      return __uint_as_float(slabs[i / 8].halves[i / 4 % 2].words[i % 4]);
    };
    Scale scale;
    FASTRNN_UNROLL for (int i = 0; i < 8 * kSlabs; ++i) scale.include(weight(i));
    scale.include_lanes(1);
    Gate gate{{}, scale.inverse()};
    FASTRNN_UNROLL for (int i = 0; i < 4 * kSlabs; ++i) {
      const int first = i / 2 * 4 + i % 2;  // a word takes two depths of one unit
      gate.slabs[i / 4].words[i % 4] =
          pack_float16(scale.factor() * weight(first), scale.factor() * weight(first + 2));
    }
    return gate;
  }

  Gate gates_[kGates] = {};
  float row_inverses_[kRows];
};

// Plain weights may take 128 of a thread's 255 registers.
template <int kOperands, bool kFits = kGates * kSlabs * sizeof(WideSlab) <= 128 * sizeof(Word)>
struct ResidentProduct : PlainProduct<kOperands> {
  using PlainProduct<kOperands>::PlainProduct;
};
template <int kOperands>
struct ResidentProduct<kOperands, false> : ScaledHalfProduct<kOperands> {
  using ScaledHalfProduct<kOperands>::ScaledHalfProduct;
};

}  // namespace fastrnn::cuda::persistent
