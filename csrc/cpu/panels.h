// The right operand of a matrix product, laid out in the order that the product reads it.
//
//   [depth, columns]  ->  [columns / kPanel][depth][kPanel], with zeros to the end of a vector
#pragma once

#include "cpu/bundle.h"

namespace fastrnn::cpu {
namespace {

constexpr Index kPanel = kTileVectors * kLanes;

// Transposes the square at the corner of `source`, taking zeros past its `rows` and `columns`.
__attribute__((noinline)) void transpose_edge(Vec* to, ConstMatrix source, Index rows,
                                              Index columns) {
  Vec square[kLanes];
  FASTRNN_UNROLL for (int i = 0; i < kLanes; ++i) {
    square[i] = i < rows ? load(source[i], min(kLanes, columns)) : Vec{};
  }
  transpose(square, [&](int i, Vec column) FASTRNN_INLINE_LAMBDA { to[i] = column; });
}

// Calls `use(i, k, vector)` with each column k in turn of the i-th kLanes rows of `source`, for i
// below kVectors. It has `rows` in all, and the last vector may run past them.
template <int kVectors, class Use>
FASTRNN_INLINE void for_each_column(ConstMatrix source, Index rows, Index columns, const Use& use) {
  // Each vector trails the one before. Abreast, their rows could outnumber a set of the cache.
  constexpr Index kLag = 2 * kCacheLine;
  const Index whole = rows >= kVectors * kLanes ? columns / kLanes * kLanes : 0;
  for (Index lead = 0; lead < whole + (kVectors - 1) * kLag; lead += kLanes) {
    FASTRNN_UNROLL for (int i = 0; i < kVectors; ++i) {
      const Index k = lead - i * kLag;
      if (k < 0 || k >= whole) continue;
      // The rows that come next lie end to end, and this square's share of them is asked for.
      prefetch(source[(kVectors + i) * kLanes] + k * kLanes, kLanes * kLanes);
      transpose(source[i * kLanes] + k, source.stride,
                [&](int j, Vec column) FASTRNN_INLINE_LAMBDA { use(i, k + j, column); });
    }
  }
  for (Index k = whole; k < columns; k += kLanes) {
    FASTRNN_UNROLL for (int i = 0; i < kVectors; ++i) {
      Vec edge[kLanes];
      transpose_edge(edge, source.at(i * kLanes, k), rows - i * kLanes, columns - k);
      const Index count = min(kLanes, columns - k);
      _Pragma("GCC unroll 1") for (Index j = 0; j < count; ++j) use(i, k + j, edge[j]);
    }
  }
}

struct Panels {
  float* data;
  Index depth;
  Index stride;  // between panels

  Panels() = default;
  Panels(float* data, Index depth) : Panels(data, depth, depth * kPanel) {}
  Panels(float* data, Index depth, Index stride) : data(data), depth(depth), stride(stride) {}

  static Index floats(Index depth, Index columns) { return depth * round_up(columns, kPanel); }

  // The panels from `column` on, which is a multiple of kPanel.
  Panels from(Index column) const { return {at(0, column), depth, stride}; }

  // `count` rows of the operand, from row `k`.
  Panels slice(Index k, Index count) const { return {at(k, 0), count, stride}; }

  // Sets row `k` of the operand.
  FASTRNN_INLINE void pack_row(Index k, const float* row, Index columns) const {
    float* to = at(k, 0);
    Index column = 0;
    for (; column + kPanel <= columns; column += kPanel, to += stride) {
      Bundle<kTileVectors>::load(row + column).store(to);
    }
    for (; column < columns; column += kLanes, to += kLanes) {
      store(to, load(row + column, min(kLanes, columns - column)));
    }
  }

  // Sets the operand to `source`, which is [depth, columns].
  void pack(ConstMatrix source, Index columns) const {
    for (Index k = 0; k < depth; ++k) pack_row(k, source[k], columns);
  }

  // Sets the operand to the transpose of `source`, which is [columns, depth].
  void pack_transposed(ConstMatrix source, Index columns) const {
    for (Index column = 0; column < columns; column += kLanes) {
      const Matrix to{at(0, column), kPanel};
      for_each_column<1>(source.at(column, 0), columns - column, depth,
                         [&](int, Index k, Vec values)
                             FASTRNN_INLINE_LAMBDA { store(to[k], values); });
    }
  }

 private:
  float* at(Index k, Index column) const {
    return data + column / kPanel * stride + k * kPanel + column % kPanel;
  }
};

}  // namespace
}  // namespace fastrnn::cpu
