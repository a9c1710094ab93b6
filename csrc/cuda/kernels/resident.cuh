// A warp's recurrent weights in registers, and the shared memory through which warps meet.
//
// FASTRNN_HIDDEN is H rounded up to a multiple of 32.
#pragma once

#include "cuda/kernels/numerics.cuh"

namespace fastrnn::cuda::persistent {

constexpr int kHidden = FASTRNN_HIDDEN, kSlabs = kHidden / kPerSlab;

// A block's 8 rows of one operand, as [slab][row][4 pieces], so that a lane reads a whole piece.
struct Board {
  Piece* pieces;

  // One of `count` boards for a step. Steps alternate between two sets, so that one barrier a step
  // is enough: nobody can be two steps ahead of a reader.
  static FASTRNN_INLINE Board of(int step, int count = 1, int which = 0) {
    return {shared_memory() + (step % 2 * count + which) * kSlabs * kWarp};
  }

  FASTRNN_INLINE void put(int row, int unit, float value) const {
    if (sizeof(Stored) == sizeof(Word)) {
      value = __uint_as_float(Precision::ready(__float_as_uint(value)));
    }
    Piece& piece = at(unit / kPerSlab, row, unit % kPerSlab / kPerPiece);
    reinterpret_cast<Stored*>(&piece)[unit % kPerPiece] = value;
  }

  FASTRNN_INLINE Piece get(int slab) const { return at(slab, lane_g(), lane_t()); }

 private:
  // A warp puts into four pairs of rows at once. The xor gives each pair its own banks.
  FASTRNN_INLINE Piece& at(int slab, int row, int piece) const {
    return pieces[slab * kWarp + ((row * 4 + piece) ^ row / 2 * 2)];
  }
};

// One gate's [16 units, H], as they are.
struct PlainWeights {
  Piece pieces[kSlabs][2];  // of the units g and g + 8

  // `matrix` is [H, H], with rows `stride` apart.
  FASTRNN_INLINE void load(const Stored* matrix, int hidden, int stride) {
    FASTRNN_UNROLL for (int half = 0; half < 2; ++half) {
      const int unit = warp() * kMmaUnits + lane_g() + half * 8;
      const Line line{matrix + unit * stride, unit < hidden ? hidden : 0};
      FASTRNN_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        const int k = slab * kPerSlab + lane_t() * kPerPiece;
        pieces[slab][half] = line.is_whole(k) ? *line.whole(k) : line.gather(k);
      }
    }
    // Only now, so that all the loads are in flight together.
    FASTRNN_UNROLL for (auto& pair : pieces) pair[0] = ready(pair[0]), pair[1] = ready(pair[1]);
  }

  FASTRNN_INLINE void multiply(float (&sums)[4], int slab, const Piece& rows) const {
    multiply_slab(sums, pieces[slab][0], pieces[slab][1], rows);
  }

  FASTRNN_INLINE float unscale(float sum) const { return sum; }
};

// The same in tf32, in half the registers: an LSTM of 128 would otherwise fill them all. float16
// has tf32's mantissa, and a power of two brings the weights into its range. They widen at each
// use.
struct PackedWeights {
  Piece pieces[kSlabs];  // a word holds the units g and g + 8
  float inverse_scale;

  FASTRNN_INLINE void load(const Stored* matrix, int hidden, int stride) {
    constexpr Word kExponent = 0xffu << 23, kOne = 127u << 23;
    constexpr Word kHeadroom = 14u << 23;  // the largest weight lands in [2^14, 2^15)
    PlainWeights plain;
    plain.load(matrix, hidden, stride);
    Word largest = kHeadroom + (1u << 23);  // a floor that keeps the scale a normal float
    FASTRNN_UNROLL for (int i = 0; i < kSlabs * 8; ++i) {
      const Word exponent = plain.pieces[i / 8][i / 4 % 2].words[i % 4] & kExponent;
      largest = exponent > largest ? exponent : largest;
    }
    const Word inverse = warp_max(largest) - kHeadroom;
    inverse_scale = __uint_as_float(inverse);
    const float scale = __uint_as_float(2 * kOne - inverse);
    FASTRNN_UNROLL for (int i = 0; i < kSlabs * 4; ++i) {
      auto scaled = [&](int half) {
        return scale * __uint_as_float(plain.pieces[i / 4][half].words[i % 4] & kTf32Bits);
      };
      pieces[i / 4].words[i % 4] = pack_float16(scaled(0), scaled(1));
    }
  }

  FASTRNN_INLINE void multiply(float (&sums)[4], int slab, const Piece& rows) const {
    Piece upper, lower;
    FASTRNN_UNROLL for (int i = 0; i < 4; ++i) {
      unpack_float16(pieces[slab].words[i], upper.words[i], lower.words[i]);
    }
    multiply_slab(sums, upper, lower, rows);
  }

  FASTRNN_INLINE float unscale(float sum) const { return sum * inverse_scale; }
};

// Plain weights take kHidden * sizeof(Stored) / 2 registers for four gates, of a thread's 255.
template <bool kFits = kHidden * sizeof(Stored) <= 256>
struct Weights : PlainWeights {};
template <>
struct Weights<false> : PackedWeights {};

}  // namespace fastrnn::cuda::persistent
