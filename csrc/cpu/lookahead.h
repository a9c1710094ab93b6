// Fetches what the next cell will read and write while a matrix product leaves the memory idle.
#pragma once

#include "cpu/matrix.h"

namespace fastrnn::cpu {
namespace {

class Lookahead {
 public:
  void clear() { next_ = count_ = 0, column_ = 0; }

  // Queues a part of an array, unless that is null.
  void add(ConstMatrix array, Range rows, Range columns) {
    if (!array.data || !rows.size() || !columns.size() || count_ == kCapacity) return;
    queue_[count_++] = {array.at(rows.begin, columns.begin), rows.size(), columns.size()};
  }

  // Called before each tile. A core has only so many reads in flight, so it asks for a few lines.
  FASTRNN_INLINE void fetch() {
    for (int lines = kLinesAtOnce; next_ < count_; ++next_) {
      Region& region = queue_[next_];
      for (; region.rows; --region.rows, region.rest = region.rest.at(1, 0), column_ = 0) {
        for (; column_ < region.columns; column_ += kCacheLine) {
          if (!lines--) return;
          __builtin_prefetch(region.rest[0] + column_, 0, 2);  // to the second level
        }
      }
    }
  }

 private:
  static constexpr int kCapacity = 8, kLinesAtOnce = 24;

  struct Region {
    ConstMatrix rest;
    Index rows, columns;
  };

  Region queue_[kCapacity];
  int next_ = 0, count_ = 0;
  Index column_ = 0;
};

}  // namespace
}  // namespace fastrnn::cpu
