// Views of floats, and the index arithmetic around them.
#pragma once

#include "cpu/simd.h"

namespace fastrnn::cpu {
namespace {

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a < b ? b : a; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }

  // One of `parts` nearly equal pieces, cut at multiples of `grain`. It may be empty.
  Range share(Index part, Index parts, Index grain = 1) const {
    const Index grains = ceil_div(size(), grain);
    auto cut = [&](Index at) { return min(begin + grains * at / parts * grain, end); };
    return {cut(part), cut(part + 1)};
  }
};

template <class Float>
struct View {
  Float* data;
  Index stride;  // between rows; 0 repeats one row

  Float* operator[](Index row) const { return data + row * stride; }
  View at(Index row, Index column) const { return {data + row * stride + column, stride}; }
  operator View<const float>() const { return {data, stride}; }
};

using Matrix = View<float>;
using ConstMatrix = View<const float>;

// Rows are short, so a call to the C library would cost more than the work.
FASTRNN_INLINE void copy(float* to, const float* from, Index count) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  if (i < count) store(to + i, load(from + i, count - i), count - i);
}

inline void zero(float* to, Index count) { __builtin_memset(to, 0, count * sizeof(float)); }

inline void add(float* __restrict to, const float* __restrict from, Index count) {
  for (Index i = 0; i < count; ++i) to[i] += from[i];
}

FASTRNN_INLINE void prefetch(const float* from, Index count) {
  for (Index i = 0; i < count; i += kCacheLine) __builtin_prefetch(from + i);
}

}  // namespace
}  // namespace fastrnn::cpu
