// The right operand of a matrix product, laid out in the order that the product reads it.
//
//   [depth, columns]  ->  [columns / kPanel][depth][kPanel], with zeros to the end of a vector
#pragma once

#include "cpu/matrix.h"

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

// Calls `use(k, column)` with each of `columns` in turn, from the first kLanes of `rows` or fewer.
template <class Use>
FASTRNN_INLINE void for_each_column(ConstMatrix source, Index rows, Index columns, const Use& use) {
  Index k = 0;
  for (; rows >= kLanes && k + kLanes <= columns; k += kLanes) {
    Vec square[kLanes];
    FASTRNN_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(source[i] + k);
    transpose(square, [&](int i, Vec column) FASTRNN_INLINE_LAMBDA { use(k + i, column); });
  }
  for (; k < columns; k += kLanes) {
    Vec edge[kLanes];
    transpose_edge(edge, source.at(0, k), rows, columns - k);
    const Index count = min(kLanes, columns - k);
    _Pragma("GCC unroll 1") for (Index i = 0; i < count; ++i) use(k + i, edge[i]);
  }
}

struct Panels {
  float* data;
  Index depth;

  static Index floats(Index depth, Index columns) { return depth * round_up(columns, kPanel); }

  // The panels from `column` on, which is a multiple of kPanel.
  Panels from(Index column) const { return {data + column * depth, depth}; }

  // Sets row `k` of the operand.
  FASTRNN_INLINE void pack_row(Index k, const float* row, Index columns) const {
    for (Index column = 0; column < columns; column += kLanes) {
      store(at(k, column), load(row + column, min(kLanes, columns - column)));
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
      for_each_column(source.at(column, 0), columns - column, depth,
                      [&](Index k, Vec values) FASTRNN_INLINE_LAMBDA { store(to[k], values); });
    }
  }

 private:
  float* at(Index k, Index column) const {
    return data + (column & -kPanel) * depth + k * kPanel + (column & (kPanel - 1));
  }
};

}  // namespace
}  // namespace fastrnn::cpu
