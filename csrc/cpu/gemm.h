// Matrix products on one thread: c = start + a b, for a `c` of [rows, columns].
//
// `start` may be `c` itself, a bias with a stride of 0, or kZero.
#pragma once

#include "cpu/bundle.h"
#include "cpu/lookahead.h"
#include "cpu/panels.h"

namespace fastrnn::cpu {
namespace {

constexpr ConstMatrix kZero{nullptr, 0};

// This much of a panel stays near the core while every row passes over it.
constexpr Index kDepthBlock = 256;

// Weights too large for the cache arrive faster if they are asked for this many floats early.
constexpr Index kPrefetchAhead = 256;

struct Tile {
  Matrix c;
  ConstMatrix start, a;
  const float* panel;
  Index rows, columns, depth;
};

// Adding `start` last makes a long sum a sum of short ones, which rounds far less.
template <class Row, int kRows>
FASTRNN_INLINE void finish(Tile tile, Row (&sums)[kRows]) {
  FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) {
    if (tile.start.data) sums[row] += Row::load(tile.start[row], tile.columns);
    sums[row].store(tile.c[row], tile.columns);
  }
}

template <bool kTransposed, int kRows, int kVectors>
void multiply_tile(const Tile& tile) {
  using Row = Bundle<kVectors>;
  // Every loop over the sums is unrolled early, or GCC keeps them in memory.
  Row sums[kRows];
  FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) {
    prefetch(tile.c[row], kVectors * kLanes);
    sums[row] = 0.0f;
  }
  const ConstMatrix a = tile.a;
  const float* panel = tile.panel;
  _Pragma("GCC unroll 4") for (Index k = 0; k < tile.depth; ++k, panel += kPanel) {
    if constexpr (!kTransposed) prefetch(panel + kPrefetchAhead, kVectors * kLanes);
    const Row b = Row::load(panel);
    FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) {
      sums[row].add_product(kTransposed ? a[k][row] : a[row][k], b);
    }
  }
  finish(tile, sums);
}

// Picks the instance of `multiply_tile` for sizes known only at run time.
template <bool kTransposed, int kRows = kTileRows, int kVectors = kTileVectors>
FASTRNN_INLINE void multiply(const Tile& tile) {
  if constexpr (kRows > 1) {
    if (tile.rows < kRows) return multiply<kTransposed, kRows - 1, kVectors>(tile);
  }
  if constexpr (kVectors > 1) {
    if (tile.columns <= (kVectors - 1) * kLanes) {
      return multiply<kTransposed, kRows, kVectors - 1>(tile);
    }
  }
  multiply_tile<kTransposed, kRows, kVectors>(tile);
}

// The height of the next tile. A remainder is spread over the last tiles, since a tile of one or
// two rows has too few sums to hide the latency of a multiply-add.
constexpr Index tile_height(Index rows_left) {
  if (rows_left <= kTileRows) return rows_left;
  if (rows_left <= 2 * kTileRows) return ceil_div(rows_left, 2);
  return rows_left <= 3 * kTileRows ? ceil_div(rows_left, 3) : kTileRows;
}

inline ConstMatrix part_of(ConstMatrix start, Index row, Index column) {
  return start.data ? start.at(row, column) : kZero;
}

// `a` is [rows, depth].
inline void gemm(Matrix c, ConstMatrix start, ConstMatrix a, Panels b, Index rows, Index columns,
                 Lookahead& ahead) {
  for (Index column = 0; column < columns; column += kPanel) {
    for (Index k = 0; k < b.depth; k += kDepthBlock) {
      for (Index row = 0, height; row < rows; row += height) {
        height = tile_height(rows - row);
        const ConstMatrix so_far = k ? c.at(row, column) : part_of(start, row, column);
        ahead.fetch();
        multiply<false>({c.at(row, column), so_far, a.at(row, k), b.from(column).data + k * kPanel,
                         height, columns - column, min(kDepthBlock, b.depth - k)});
      }
    }
  }
}

// One vector of columns of `gemm_unpacked`. Each square of `b` is transposed in registers.
template <int kRows = kTileRows>
void multiply_unpacked(const Tile& tile, ConstMatrix b) {
  if constexpr (kRows > 1) {
    if (tile.rows < kRows) return multiply_unpacked<kRows - 1>(tile, b);
  }
  Bundle<1> sums[kRows];
  FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) sums[row] = 0.0f;
  const ConstMatrix a = tile.a;
  for_each_column(b, tile.columns, tile.depth, [&](Index k, Vec weights) FASTRNN_INLINE_LAMBDA {
    FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) {
      sums[row].add_product(a[row][k], Bundle<1>(weights));
    }
  });
  finish(tile, sums);
}

// The same as `gemm`, bit for bit, for a `b` of [columns, depth] as torch keeps weights. It is
// slower, but for a few rows it is done before `b` could be packed.
inline void gemm_unpacked(Matrix c, ConstMatrix start, ConstMatrix a, ConstMatrix b, Index rows,
                          Index columns, Index depth) {
  for (Index column = 0; column < columns; column += kLanes) {
    for (Index k = 0; k < depth; k += kDepthBlock) {
      for (Index row = 0, height; row < rows; row += height) {
        height = tile_height(rows - row);
        const ConstMatrix so_far = k ? c.at(row, column) : part_of(start, row, column);
        multiply_unpacked({c.at(row, column), so_far, a.at(row, k), nullptr, height,
                           columns - column, min(kDepthBlock, depth - k)},
                          b.at(column, k));
      }
    }
  }
}

// `a` is [depth, rows], for a short depth. Here it is the strided operand that stays in cache.
inline void gemm_transposed(Matrix c, ConstMatrix start, ConstMatrix a, Panels b, Index rows,
                            Index columns, Lookahead& ahead) {
  for (Index row = 0, height; row < rows; row += height) {
    height = tile_height(rows - row);
    for (Index column = 0; column < columns; column += kPanel) {
      ahead.fetch();
      multiply<true>({c.at(row, column), part_of(start, row, column), a.at(0, row),
                      b.from(column).data, height, columns - column, b.depth});
    }
  }
}

}  // namespace
}  // namespace fastrnn::cpu
