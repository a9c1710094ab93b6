// A warp's 32 lines of weights, in its registers, and their product with a tile in shared memory.
//
// A thread has the four lines from `4 * lane_g()` on, and piece `lane_t()` of each of their slabs.
// The rows take the narrow side of the `mma`, so that a few rows waste little.
#pragma once

#include "cuda/kernels/team.cuh"

namespace fastrnn::cuda::team {

constexpr int kWarpLines = 32;

// The pieces from one row of a tile to the next, which keep two rows' slabs in different banks.
constexpr int tile_stride(int slabs) { return slabs * 4 | 4; }

// A thread's products: those of its four lines with a quarter of the tile's rows.
struct Sums {
  static constexpr int kCount = kRows / 4;
  float values[kRows / kMmaNarrow][2][4] = {};

  static constexpr int offset(int i) { return i / 2 * kMmaNarrow + i % 2; }
  static FASTRNN_INLINE int row(int i) { return lane_t() * 2 + offset(i); }

  FASTRNN_INLINE float& at(int i, int line) {
    return values[i / 2][line / 2][line % 2 * 2 + i % 2];
  }

  FASTRNN_INLINE Floats<4> of_row(int i) { return {{at(i, 0), at(i, 1), at(i, 2), at(i, 3)}}; }
};

template <int kSlabs>
class Weights {
 public:
  // `fetch(slab, lines)` fills this thread's four pieces of a slab.
  template <bool kAligned, class Fetch>
  FASTRNN_INLINE void load(Fetch fetch) {
    // Registers take no index at run time, so a slab enters at the end, and the others move up.
    auto push = [&](int slab) {
      Piece lines[4] = {};
      fetch(slab, lines);
      FASTRNN_UNROLL for (int i = 0; i < 2; ++i) {
        FASTRNN_UNROLL for (int s = 1; s < kSlabs; ++s) slabs_[s - 1][i] = slabs_[s][i];
        slabs_[kSlabs - 1][i] = WideSlab::of_lines(lines[2 * i], lines[2 * i + 1]);
      }
    };
    // Ragged halves are loaded into a register each. All at once, they would spill.
    if constexpr (kAligned || sizeof(Stored) == sizeof(Word)) {
      FASTRNN_UNROLL for (int slab = 0; slab < kSlabs; ++slab) push(slab);
    } else {
      FASTRNN_KEEP_LOOP for (int slab = 0; slab < kSlabs; ++slab) push(slab);
    }
  }

  // The weights' slabs are those of the tile from `first_slab` on.
  FASTRNN_INLINE void multiply(Sums& sums, const Piece* tile, int stride,
                               int first_slab = 0) const {
    const int first = first_slab * 4 + lane_t();
    if constexpr (kIsTrueFloat32<Precision>) {
      multiply_plainly(sums, tile, stride, first);
    } else {
      const Piece* own = tile + opaque(lane_g() * stride + first);
      FASTRNN_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        FASTRNN_UNROLL for (int n = 0; n < kRows / kMmaNarrow; ++n) {
          const Piece rows = own[n * kMmaNarrow * stride + slab * 4];
          FASTRNN_UNROLL for (int i = 0; i < 2; ++i) {
            multiply_slab(sums.values[n][i], slabs_[slab][i], rows);
          }
        }
      }
    }
  }

 private:
  // True float32 takes plain multiply-adds, which sm_75 has too, and which on an RTX card beat
  // three `mma`s. A lane multiplies its quarter of the depth by all 8 rows, its own two first, and
  // four lanes then add their parts.
  FASTRNN_INLINE void multiply_plainly(Sums& sums, const Piece* tile, int stride, int first) const {
    static_assert(kRows == kMmaNarrow || !kIsTrueFloat32<Precision>);
    float parts[kMmaNarrow][4] = {};
    FASTRNN_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      FASTRNN_UNROLL for (int i = 0; i < kMmaNarrow; ++i) {
        const Piece* pair = tile + opaque((i / 2 ^ lane_t()) * 2 * stride + first);
        const Piece row = pair[i % 2 * stride + slab * 4];
        FASTRNN_UNROLL for (int j = 0; j < 16; ++j) {
          const int line = j % 4, k = j / 4;
          const Word weight = slabs_[slab][line / 2].halves[k / 2].words[k % 2 * 2 + line % 2];
          parts[i][line] += __uint_as_float(weight) * __uint_as_float(row.words[k]);
        }
      }
    }
    FASTRNN_UNROLL for (int j = 0; j < 8; ++j) {
      const int i = j / 4, line = j % 4;
      const float own = parts[i][line] + exchange(parts[i + 4][line], 2);
      const float other = parts[i + 2][line] + exchange(parts[i + 6][line], 2);
      sums.at(i, line) += own + exchange(other, 1);
    }
  }

  WideSlab slabs_[kSlabs][2] = {};
};

}  // namespace fastrnn::cuda::team
