// Matrix products on one thread: c = start + a b, for a `c` of [rows, columns].
//
// `start` may be `c` itself, a bias with a stride of 0, or kZero.
#pragma once

#include "cpu/panels.h"

namespace fastrnn::cpu {
namespace {

constexpr ConstMatrix kZero{nullptr, 0};

// This much of a panel stays in the first-level cache while every row passes over it.
constexpr Index kDepthBlock = 16 * 1024 / (kPanel * sizeof(float));

// Weights too large for the cache arrive faster if they are asked for this many floats early.
constexpr Index kPrefetchAhead = 256;

struct Tile {
  Matrix c;
  ConstMatrix start, a;
  const float* panel;
  Index depth;
};

template <bool kTransposed, int kRows, int kVectors>
void multiply_tile(const Tile& tile) {
  // Every loop over the sums is unrolled early, or GCC keeps them in memory.
  Vec sums[kRows][kVectors];
  FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) {
    __builtin_prefetch(tile.c[row], 1);
    __builtin_prefetch(tile.c[row] + kVectors * kLanes - 1, 1);
    FASTRNN_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = Vec{};
  }
  const ConstMatrix a = tile.a;
  const float* panel = tile.panel;
  _Pragma("GCC unroll 4") for (Index k = 0; k < tile.depth; ++k, panel += kPanel) {
    if constexpr (!kTransposed) __builtin_prefetch(panel + kPrefetchAhead);
    Vec b[kVectors];
    FASTRNN_UNROLL for (int v = 0; v < kVectors; ++v) b[v] = load(panel + v * kLanes);
    FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) {
      const float factor = kTransposed ? a[k][row] : a[row][k];
      FASTRNN_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += factor * b[v];
    }
  }
  // Adding `start` last makes a long sum a sum of short ones, which rounds far less.
  const Matrix c = tile.c;
  const ConstMatrix start = tile.start;
  FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) {
    FASTRNN_UNROLL for (int v = 0; v < kVectors; ++v) {
      if (start.data) sums[row][v] += load(start[row] + v * kLanes);
      store(c[row] + v * kLanes, sums[row][v]);
    }
  }
}

// Picks the instance of `multiply_tile` for sizes known only at run time.
template <bool kTransposed, int kRows = kTileRows, int kVectors = kTileVectors>
FASTRNN_INLINE void multiply_vectors(const Tile& tile, Index rows, Index vectors) {
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return multiply_vectors<kTransposed, kRows - 1, kVectors>(tile, rows, vectors);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return multiply_vectors<kTransposed, kRows, kVectors - 1>(tile, rows, vectors);
    }
  }
  multiply_tile<kTransposed, kRows, kVectors>(tile);
}

template <bool kTransposed>
FASTRNN_INLINE void multiply_columns(const Tile& tile, Index rows, Index columns) {
  // A tile that ends inside a vector goes through the stack.
  float spill[kTileRows * kPanel];
  const Tile ragged{{spill, kPanel}, kZero, tile.a, tile.panel, tile.depth};
  const bool whole = columns % kLanes == 0;
  multiply_vectors<kTransposed>(whole ? tile : ragged, rows, ceil_div(columns, kLanes));
  if (whole) return;
  for (Index row = 0; row < rows; ++row) {
    if (tile.start.data) add(ragged.c[row], tile.start[row], columns);
    copy(tile.c[row], ragged.c[row], columns);
  }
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
inline void gemm(Matrix c, ConstMatrix start, ConstMatrix a, Panels b, Index rows, Index columns) {
  for (Index column = 0; column < columns; column += kPanel) {
    for (Index k = 0; k < b.depth; k += kDepthBlock) {
      const float* panel = b.from(column).data + k * kPanel;
      const Index depth = min(kDepthBlock, b.depth - k);
      for (Index row = 0, height; row < rows; row += height) {
        height = tile_height(rows - row);
        const ConstMatrix so_far = k ? c.at(row, column) : part_of(start, row, column);
        const Tile tile{c.at(row, column), so_far, a.at(row, k), panel, depth};
        multiply_columns<false>(tile, height, min(kPanel, columns - column));
      }
    }
  }
}

// `a` is [depth, rows], for a short depth. Here it is the strided operand that stays in cache.
inline void gemm_transposed(Matrix c, ConstMatrix start, ConstMatrix a, Panels b, Index rows,
                            Index columns) {
  for (Index row = 0, height; row < rows; row += height) {
    height = tile_height(rows - row);
    for (Index column = 0; column < columns; column += kPanel) {
      const Tile tile{c.at(row, column), part_of(start, row, column), a.at(0, row),
                      b.from(column).data, b.depth};
      multiply_columns<true>(tile, height, min(kPanel, columns - column));
    }
  }
}

// `a` is [rows, depth], and `b` is [columns, depth] as torch keeps weights. Slower than `gemm`,
// but for very few rows it is done before `b` could be packed.
inline void gemm_unpacked(Matrix c, ConstMatrix start, ConstMatrix a, ConstMatrix b, Index rows,
                          Index columns, Index depth) {
  constexpr int kGroup = 8;  // columns at once, to hide the latency of a multiply-add
  for (Index column = 0; column < columns; column += kGroup) {
    const float* weights[kGroup];
    for (int j = 0; j < kGroup; ++j) weights[j] = b[min(column + j, columns - 1)];
    for (Index row = 0; row < rows; ++row) {
      Vec sums[kGroup] = {};
      Index k = 0;
      for (; k + kLanes <= depth; k += kLanes) {
        const Vec factor = load(a[row] + k);
        FASTRNN_UNROLL for (int j = 0; j < kGroup; ++j) sums[j] += factor * load(weights[j] + k);
      }
      float totals[kGroup];
      FASTRNN_UNROLL for (int j = 0; j < kGroup; ++j) totals[j] = sum_lanes(sums[j]);
      for (; k < depth; ++k) {
        FASTRNN_UNROLL for (int j = 0; j < kGroup; ++j) totals[j] += a[row][k] * weights[j][k];
      }
      for (Index j = 0; j < min(kGroup, columns - column); ++j) {
        c[row][column + j] = start[row][column + j] + totals[j];
      }
    }
  }
}

}  // namespace
}  // namespace fastrnn::cpu
