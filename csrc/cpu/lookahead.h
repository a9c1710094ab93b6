// Fetches what the next cell will read and write while a matrix product leaves the memory idle.
//
// It asks a little at a time, from inside the product's innermost loop. A burst would take all the
// reads that a core can have in flight, and the product would wait for its own operands.
#pragma once

#include "cpu/panels.h"

namespace fastrnn::cpu {
namespace {

class Lookahead {
 public:
  explicit Lookahead(bool streams_weights) : streams_weights(streams_weights) {}

  // The weights are too large to stay near the core, so a product asks for them early too.
  const bool streams_weights;

  void clear() { floats_ = next_ = count_ = 0, at_ = end_ = nullptr; }

  // Queues a part of an array, unless that is null.
  void add(ConstMatrix array, Range rows, Range columns) {
    const Index floats = rows.size() * columns.size();
    if (!array.data || !floats || count_ == kCapacity) return;
    const ConstMatrix corner = array.at(rows.begin, columns.begin);
    queue_[count_++] = columns.size() == array.stride ? Region{corner, 1, floats}
                                                      : Region{corner, rows.size(), columns.size()};
    floats_ += floats;
  }

  // Sets a pace that empties the queue a fifth before products of this size are done.
  void spread_over(Index multiply_adds) {
    constexpr Index kEachRound = kRound * kTileRows * kPanel;
    pace_ = min(floats_ * kEachRound * 5 / (4 * multiply_adds) + 1, kCacheLine);
  }

  // A tile's innermost loop: calls `work(k)` for each k below `depth`.
  template <class Work>
  FASTRNN_INLINE void interleave(Index depth, const Work& work) {
    auto [at, pace] = take(depth / kRound);
    Index k = 0;
    for (; k + kRound <= depth; k += kRound, at += pace) {
      __builtin_prefetch(at, 0, 2);  // to the second level
      FASTRNN_UNROLL for (int i = 0; i < kRound; ++i) work(k + i);
    }
    _Pragma("GCC unroll 1") for (; k < depth; ++k) work(k);
  }

 private:
  static constexpr int kCapacity = 8;
  static constexpr int kRound = 4;  // steps of the innermost loop for each request

  struct Region {
    ConstMatrix rest;
    Index rows, columns;
  };

  struct Requests {
    const float* first;
    Index pace;
  };

  // They stay within a row. With nothing queued they ask for this object, which is at hand.
  FASTRNN_INLINE Requests take(Index rounds) {
    if (at_ == end_ && next_ < count_) {
      Region& region = queue_[next_];
      at_ = region.rest.data, end_ = at_ + region.columns;
      region.rest = region.rest.at(1, 0), next_ += !--region.rows;
    }
    if (at_ == end_ || !rounds) return {reinterpret_cast<const float*>(this), 0};
    const float* const first = at_;
    const Index floats = min(rounds * pace_, end_ - at_);
    at_ += floats;
    return {first, at_ < end_ ? pace_ : floats / rounds};
  }

  Region queue_[kCapacity];
  int next_ = 0, count_ = 0;
  Index floats_ = 0, pace_ = 0;                 // in the queue, and from one request to the next
  const float *at_ = nullptr, *end_ = nullptr;  // what is left of a row
};

}  // namespace
}  // namespace fastrnn::cpu
