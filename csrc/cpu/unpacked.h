// Products with weights as torch keeps them, for calls too short to repay a packed copy.
#pragma once

#include "cpu/gemm.h"

namespace fastrnn::cpu {
namespace {

// The transpose of a right operand, as forward finds torch's weights: [columns, depth].
struct Columns {
  ConstMatrix weights;
  Index depth;
};

// kVectors of the columns of a product. Each square of the weights is transposed in registers.
template <int kRows, int kVectors>
void multiply_columns(const Target& to, const Terms<Columns>& terms, Index column) {
  Bundle<1> sums[kVectors * kRows];
  FASTRNN_UNROLL for (int i = 0; i < kVectors * kRows; ++i) {
    sums[i] = Bundle<1>::load(to.start[i % kRows] + column + i / kRows * kLanes);
  }
  for (const auto& term : terms) {
    const ConstMatrix a = term.a;
    auto add = [&](int vector, Index k, Vec weights) FASTRNN_INLINE_LAMBDA {
      FASTRNN_UNROLL for (int row = 0; row < kRows; ++row) {
        sums[vector * kRows + row].add_product(a[row][k], Bundle<1>(weights));
      }
    };
    for_each_column<kVectors>(term.b.weights.at(column, 0), to.columns - column, term.b.depth, add);
  }
  FASTRNN_UNROLL for (int i = 0; i < kVectors * kRows; ++i) {
    sums[i].store(to.c[i % kRows] + column + i / kRows * kLanes);
  }
}

// The same as with packed weights, bit for bit. `start` is not kZero.
inline void gemm(const Target& to, const Terms<Columns>& terms, Lookahead&) {
  Index column = 0;
  if (to.rows <= kTileRows) {
    // The sums of one row are one long chain, so it takes two at a time, if their squares are
    // small.
    const bool pairs = to.rows == 1 && kLanes <= 8;
    for (; pairs && column + 2 * kLanes <= to.columns; column += 2 * kLanes) {
      multiply_columns<1, 2>(to, terms, column);
    }
    for (; column < to.columns; column += kLanes) {
      with_constant<kTileRows>(
          to.rows, [&](auto rows) { multiply_columns<rows.value, 1>(to, terms, column); });
    }
  }
  // More rows share a panel, which is packed just before its use and never leaves the cache.
  Vec room[kDepthBlock * kTileVectors];
  for (; column < to.columns; column += kPanel) {
    Target part{to.c.at(0, column), to.start.at(0, column), to.rows,
                min(kPanel, to.columns - column)};
    for (const auto& [a, b] : terms) {
      for (Index k = 0; k < b.depth; k += kDepthBlock, part.start = part.c) {
        const Panels panel(reinterpret_cast<float*>(room), min(kDepthBlock, b.depth - k));
        panel.pack_transposed(b.weights.at(column, k), part.columns);
        Terms<Panels> packed;
        packed.add(a.at(0, k), panel);
        Lookahead next(false);  // for the weights of the next panel
        next.add(b.weights, {column + part.columns, min(column + 2 * kPanel, to.columns)},
                 {k, k + panel.depth});
        next.spread_over(to.rows * kPanel * panel.depth);
        multiply(part, packed, next);
      }
    }
  }
}

// A right operand as backward finds torch's weights: [depth, columns].
struct Rows {
  ConstMatrix weights;
  Index depth;
};

// Reads the weights once, a few whole rows at a time, and keeps the sums in `c`. For a few rows of
// `c`, that is done before the weights could be packed. `start` is kZero.
inline void gemm(const Target& to, const Terms<Rows>& terms, Lookahead&) {
  constexpr Index kAtOnce = 8;
  for (Index row = 0; row < to.rows; ++row) zero(to.c[row], round_up(to.columns, kLanes));
  for (const auto& term : terms) {
    const ConstMatrix a = term.a, b = term.b.weights;
    for (Index first = 0; first < term.b.depth; first += kAtOnce) {
      const Index end = min(first + kAtOnce, term.b.depth);
      auto add = [&](auto bundle, Index column, Index floats) FASTRNN_INLINE_LAMBDA {
        using Value = decltype(bundle);
        for (Index row = 0; row < to.rows; ++row) {
          Value sum = Value::load(to.c[row] + column);
          for (Index k = first; k < end; ++k) {
            sum.add_product(a[row][k], Value::load(b[k] + column, floats));
          }
          sum.store(to.c[row] + column);
        }
      };
      for_each_bundle<8>({0, to.columns}, add);
    }
  }
}

}  // namespace
}  // namespace fastrnn::cpu
