// Matrix products on one thread: c = start + a b.
//
// `start` may be `c` itself, a bias with a stride of 0, or kZero.
#pragma once

#include "cpu/bundle.h"
#include "cpu/lookahead.h"
#include "cpu/panels.h"

namespace fastrnn::cpu {
namespace {

constexpr ConstMatrix kZero{nullptr, 0};

// This much of a panel, 32 KiB, stays near the core while every row passes over it.
constexpr Index kDepthBlock = (32 << 10) / sizeof(float) / kPanel;

// Weights too large for the cache arrive faster if they are asked for this many floats early.
// The first figure was measured with AVX2 on a Zen 3.
constexpr Index kPrefetchAhead = kLanes == 8 ? 768 : 256;

// Where a product goes. `c` and `start` are [rows, columns].
struct Target {
  Matrix c;
  ConstMatrix start;
  Index rows, columns;
};

// Several products that are summed in registers, as one product of their depths together.
template <class Weights>
class Terms {
 public:
  struct Term {
    ConstMatrix a;  // [rows, b.depth]
    Weights b;
  };

  void add(ConstMatrix a, Weights b) { terms_[count_++] = {a, b}; }
  const Term* begin() const { return terms_; }
  const Term* end() const { return terms_ + count_; }

 private:
  Term terms_[kMostGates];
  int count_ = 0;
};

// Cuts rows into as few tiles as hold them, of `height` rows and then of one row less. A remainder
// of one or two rows would have too few sums to hide the latency of a multiply-add.
struct Tiling {
  Index height, tall_rows;

  explicit Tiling(Index rows) {
    const Index tiles = ceil_div(rows, kTileRows);
    height = ceil_div(rows, tiles);
    tall_rows = (rows - tiles * (height - 1)) * height;
  }
};

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls `use(Constant<value>())`, for a value from 1 to kMost. A larger one counts as kMost.
template <int kMost, class Use>
FASTRNN_INLINE void with_constant(Index value, const Use& use) {
  if constexpr (kMost > 1) {
    if (value < kMost) return with_constant<kMost - 1>(value, use);
  }
  use(Constant<kMost>());
}

// The tiles of `rows` at `column`. Each sum goes on from `start` through the terms in order, so it
// rounds alike however a product is cut into tiles, terms or calls. `kStreams` asks for the panel
// ahead of its use.
template <int kRows, int kVectors, bool kStreams>
__attribute__((noinline)) void multiply_tiles(const Target& to, const Terms<Panels>& terms,
                                              Range rows, Index column, Lookahead& ahead) {
  using Row = Bundle<kVectors>;
  for (Index first = rows.begin; first < rows.end; first += kRows) {
    const Matrix c = to.c.at(first, column);
    // Every loop over the sums is unrolled early, or GCC keeps them in memory.
    Row sums[kRows];
    if (to.start.data) {
      const ConstMatrix start = to.start.at(first, column);
      FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) sums[row] = Row::load(start[row]);
    } else {
      FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) sums[row] = 0.0f;
    }
    for (const auto& term : terms) {
      const ConstMatrix a = term.a.at(first, 0);
      const Index depth = term.b.depth, stride = term.b.stride;
      const float* panel = term.b.from(column).data;
      ahead.interleave(depth, [&](Index k) FASTRNN_INLINE_LAMBDA {
        Row b;
        FASTRNN_UNROLL for (int i = 0; i < kVectors; ++i) {
          const float* from = panel + i / kTileVectors * stride + i % kTileVectors * kLanes;
          if (kStreams && i * kLanes % kCacheLine == 0) __builtin_prefetch(from + kPrefetchAhead);
          b.parts[i] = load(from);
        }
        FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) sums[row].add_product(a[row][k], b);
        panel += kPanel;
      });
    }
    FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) sums[row].store(c[row]);
  }
}

// One or two rows get enough sums only from several panels. Returns the columns done.
template <int kRows>
Index multiply_wide(const Target& to, const Terms<Panels>& terms, Lookahead& ahead) {
  constexpr int kVectors = 8 / kRows;
  Index column = 0;
  for (; to.columns - column > (kVectors - 1) * kLanes; column += kVectors * kLanes) {
    multiply_tiles<kRows, kVectors, false>(to, terms, {0, kRows}, column, ahead);
  }
  return column;
}

inline void multiply(const Target& to, const Terms<Panels>& terms, Lookahead& ahead) {
  const Tiling tiling(to.rows);
  Index column = to.rows == 1   ? multiply_wide<1>(to, terms, ahead)
                 : to.rows == 2 ? multiply_wide<2>(to, terms, ahead)
                                : 0;
  for (; column < to.columns; column += kPanel) {
    const Index vectors = ceil_div(to.columns - column, kLanes);
    auto multiply_rows = [&](Range rows, Index height) {
      with_constant<kTileRows>(height, [&](auto tall) {
        constexpr int kRows = decltype(tall)::value;
        if (vectors >= kTileVectors && ahead.streams_weights) {
          return multiply_tiles<kRows, kTileVectors, true>(to, terms, rows, column, ahead);
        }
        with_constant<kTileVectors>(vectors, [&](auto wide) {
          multiply_tiles<kRows, wide.value, false>(to, terms, rows, column, ahead);
        });
      });
    };
    multiply_rows({0, tiling.tall_rows}, tiling.height);
    if (tiling.tall_rows < to.rows) multiply_rows({tiling.tall_rows, to.rows}, tiling.height - 1);
  }
}

// `c` and `start` must have room for their columns in whole vectors.
inline void gemm(Target to, const Terms<Panels>& terms, Lookahead& ahead) {
  if (to.rows <= kTileRows) return multiply(to, terms, ahead);  // no panel is read twice
  Index left = 0;
  for (const auto& term : terms) left += term.b.depth;
  const Index depth = ceil_div(left, ceil_div(left, kDepthBlock));
  Terms<Panels> block;
  Index room = depth;
  for (const auto& [a, b] : terms) {
    for (Index k = 0, taken; k < b.depth; k += taken) {
      taken = min(room, b.depth - k);
      block.add(a.at(0, k), b.slice(k, taken));
      room -= taken, left -= taken;
      if (room && left) continue;
      multiply(to, block, ahead);
      block = {}, room = depth, to.start = to.c;
    }
  }
}

// kRows of `gemm_transposed`, from row `first`.
template <int kRows>
__attribute__((noinline)) void multiply_transposed(const Target& to, ConstMatrix a, Panels b,
                                                   Index first, Lookahead& ahead) {
  auto tile = [&](auto vectors, Index column, Index floats) FASTRNN_INLINE_LAMBDA {
    using Row = Bundle<vectors.value>;
    const Matrix c = to.c.at(first, column);
    Row sums[kRows];
    FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) {
      prefetch(c[row], vectors.value * kLanes);
      sums[row] = 0.0f;
    }
    const float *panel = b.from(column).data, *factors = a[0] + first;
    ahead.interleave(b.depth, [&](Index) FASTRNN_INLINE_LAMBDA {
      const Row values = Row::load(panel);
      FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) {
        sums[row].add_product(factors[row], values);
      }
      panel += kPanel, factors += a.stride;
    });
    // Adding `start` last makes a sum over all positions a sum of short ones, which rounds less.
    if (to.start.data) {
      const ConstMatrix start = to.start.at(first, column);
      FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) {
        sums[row] += Row::load(start[row], floats);
      }
    }
    FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) sums[row].store(c[row], floats);
  };
  Index column = 0;
  for (; column + kPanel <= to.columns; column += kPanel) {
    tile(Constant<kTileVectors>(), column, kPanel);
  }
  if (const Index floats = to.columns - column) {
    with_constant<kTileVectors>(ceil_div(floats, kLanes), [&](auto vectors) FASTRNN_INLINE_LAMBDA {
      tile(vectors, column, floats);
    });
  }
}

// `a` is [depth, rows], for a short depth. Here it is the strided operand that stays in cache, and
// `c` needs no room past its columns.
inline void gemm_transposed(const Target& to, ConstMatrix a, Panels b, Lookahead& ahead) {
  const Tiling tiling(to.rows);
  for (Index row = 0, height; row < to.rows; row += height) {
    height = tiling.height - (row >= tiling.tall_rows);
    with_constant<kTileRows>(
        height, [&](auto rows) { multiply_transposed<rows.value>(to, a, b, row, ahead); });
  }
}

}  // namespace
}  // namespace fastrnn::cpu
