// The working memory of a pass.
#pragma once

#include "cpu/panels.h"
#include "cpu/runtime.h"

namespace fastrnn::cpu {
namespace {

// `count` matrices of the same shape: one for each thread, team or gate.
class Scratch {
 public:
  // An odd number of cache lines a row keeps a column from falling into one set of the cache.
  Scratch(Arena& arena, Index count, Index rows, Index columns)
      : stride_((ceil_div(columns, kCacheLine) | 1) * kCacheLine),
        floats_(rows * stride_),
        arena_(arena),
        offset_(arena.reserve(count * floats_)) {}

  Matrix operator[](Index which) const {
    return {arena_.data() + offset_ + which * floats_, stride_};
  }

 private:
  Index stride_, floats_;
  const Arena& arena_;
  Index offset_;
};

// `count` packed operands of the same shape.
class PackedScratch {
 public:
  PackedScratch(Arena& arena, Index count, Index depth, Index columns)
      : depth_(depth),
        floats_(Panels::floats(depth, columns)),
        arena_(arena),
        offset_(arena.reserve(count * floats_)) {}

  Panels operator[](Index which) const {
    return {arena_.data() + offset_ + which * floats_, depth_};
  }

 private:
  Index depth_, floats_;
  const Arena& arena_;
  Index offset_;
};

}  // namespace
}  // namespace fastrnn::cpu
