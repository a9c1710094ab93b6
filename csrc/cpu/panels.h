// The right operand of a matrix product, laid out in the order that the product reads it.
//
//   [depth, columns]  ->  [columns / kPanel][depth][kPanel], with zeros past the last column
#pragma once

#include "cpu/matrix.h"
#include "cpu/simd.h"

namespace fastrnn::cpu {
namespace {

constexpr Index kPanel = kTileVectors * kLanes;

struct Panels {
  float* data;
  Index depth;

  static Index floats(Index depth, Index columns) { return depth * round_up(columns, kPanel); }

  // The panels from `column` on, which is a multiple of kPanel.
  Panels from(Index column) const { return {data + column * depth, depth}; }

  // Sets row `k` of the operand.
  void pack_row(Index k, const float* row, Index columns) const {
    Index column = 0;
    for (; column + kPanel <= columns; column += kPanel) {
      copy(from(column).data + k * kPanel, row + column, kPanel);
    }
    if (column < columns) {
      float* last = from(column).data + k * kPanel;
      zero(last, kPanel);
      copy(last, row + column, columns - column);
    }
  }

  // Sets the operand to `source`, which is [depth, columns].
  void pack(ConstMatrix source, Index columns) const {
    for (Index k = 0; k < depth; ++k) pack_row(k, source[k], columns);
  }

  // Sets the operand to the transpose of `source`, which is [columns, depth].
  void pack_transposed(ConstMatrix source, Index columns) const {
    for (Index column = 0; column < round_up(columns, kPanel); column += 4) {
      const Matrix to{from(column / kPanel * kPanel).data + column % kPanel, kPanel};
      Index k = 0;
      if (column + 4 <= columns) {
        for (; k + 4 <= depth; k += 4) transpose_4x4(to.at(k, 0), source.at(column, k));
      }
      for (; k < depth; ++k) {
        for (Index j = 0; j < 4; ++j) to[k][j] = column + j < columns ? source[column + j][k] : 0;
      }
    }
  }

 private:
  static FASTRNN_INLINE void transpose_4x4(Matrix to, ConstMatrix source) {
    auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
    auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
    const Quad a = load<Quad>(source[0]), b = load<Quad>(source[1]);
    const Quad c = load<Quad>(source[2]), d = load<Quad>(source[3]);
    store(to[0], low(low(a, c), low(b, d)));
    store(to[1], high(low(a, c), low(b, d)));
    store(to[2], low(high(a, c), high(b, d)));
    store(to[3], high(high(a, c), high(b, d)));
  }
};

}  // namespace
}  // namespace fastrnn::cpu
