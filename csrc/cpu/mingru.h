// A whole MinGRU layer: the product of the weights and the input, and then the scan of scan.h.
//
// A thread takes its own rows through all steps, a chunk of positions at a time. A chunk's sums and
// their gradients thus pass between the product and the scan while they are in cache.
#pragma once

#include "cpu/gemm.h"
#include "cpu/plan.h"
#include "cpu/scan.h"
#include "cpu/scratch.h"

namespace fastrnn::cpu {
namespace {

// Some steps of some rows. An array of [T, B, ...] or [B, T, ...] holds them as equal `lines`.
struct ScanChunk {
  const ScanLayer& p;
  Range steps, rows;

  Index size() const { return steps.size() * rows.size(); }
  Range lines() const { return p.batch_first ? rows : steps; }
  Range along() const { return p.batch_first ? steps : rows; }
  Index line_stride() const { return p.batch_first ? p.steps : p.rows; }

  // Calls `use(i, step, row, position)` for each i-th position, in the order of memory or its
  // reverse.
  template <bool kReversed = false, class Use>
  FASTRNN_INLINE void for_each(const Use& use) const {
    const Index count = lines().size(), length = along().size();
    for (Index j = 0; j < count; ++j) {
      for (Index k = 0; k < length; ++k) {
        const Index line = kReversed ? count - 1 - j : j, nth = kReversed ? length - 1 - k : k;
        const Index outer = lines().begin + line, inner = along().begin + nth;
        use(line * length + nth, p.batch_first ? inner : outer, p.batch_first ? outer : inner,
            outer * line_stride() + inner);
      }
    }
  }

  // Queues its part of an array with `width` floats at each position.
  void expect(Lookahead& ahead, const void* array, Index width) const {
    ahead.add({static_cast<const float*>(array), line_stride() * width}, lines(),
              {along().begin * width, along().end * width});
  }
};

class MingruLayer {
 public:
  MingruLayer(const ScanLayer& p, int available)
      : p_(p),
        width_(p.width),
        sums_width_(3 * p.width),
        threads_(max(min(min(available, p.rows), work(p.steps * p.rows) / kWorkPerThread), 1)),
        saved_sums_(p.states ? static_cast<float*>(p.states) + p.steps * p.rows * width_ : nullptr),
        sums_(arena_, threads_, kChunk, sums_width_),
        inputs_(arena_, threads_, kChunk, width_) {}

  bool solve(const ScanForward& p) {
    const PackedScratch weights(arena_, threads_, width_, sums_width_);
    arena_.allocate();
    Pass::expect_sequence(p, p.format, p.out);
    Pass::expect_sequence(p, p.format, p.states, 4);
    return in_parallel(threads_, [&](int thread) {
      weights[thread].pack_transposed({static_cast<const float*>(p.a), width_}, sums_width_);
      for_each_chunk<false>(thread, [&](const ScanChunk& chunk, const ScanChunk& next) {
        forward(p, chunk, next, weights[thread], inputs_[thread], sums_[thread]);
      });
    });
  }

  bool solve(const ScanBackward& p) {
    const PackedScratch weights(arena_, threads_, sums_width_, width_);
    const PackedScratch operands(arena_, threads_, kChunk, width_);
    const Scratch partials(arena_, threads_ - 1, sums_width_, width_);
    arena_.allocate();
    Pass::expect_sequence(p, p.format, p.grad_b);
    const Matrix total{static_cast<float*>(p.grad_a), width_};
    return in_parallel(threads_, [&](int thread) {
      weights[thread].pack({static_cast<const float*>(p.a), width_}, width_);
      const Matrix grad_weights = thread ? partials[thread - 1] : total;
      Target sum{grad_weights, kZero, sums_width_, width_};
      for_each_chunk<true>(thread, [&](const ScanChunk& chunk, const ScanChunk& next) {
        const Panels operand{operands[thread].data, chunk.size()};
        backward(p, chunk, next, weights[thread], operand, sum, inputs_[thread], sums_[thread]);
        sum.start = grad_weights;
      });
      if (threads_ > 1) barrier();
      const Range mine = Range{0, sums_width_}.share(thread, threads_);
      for (Index other = 0; other < threads_ - 1; ++other) {
        for (Index i = mine.begin; i < mine.end; ++i) add(total[i], partials[other][i], width_);
      }
    });
  }

 private:
  using Pass = ScanPass<Mingru>;
  static constexpr Index kChunk = 96;  // positions: whole tiles, whose arrays fit a second level

  Index work(Index positions) const { return positions * width_ * sums_width_; }  // multiply-adds
  const float* x(Index position) const {
    return static_cast<const float*>(p_.b) + position * width_;
  }

  // Calls `use(chunk, next)` for each of a thread's chunks. The last one's `next` is empty.
  template <bool kBackward, class Use>
  void for_each_chunk(int thread, const Use& use) const {
    const Range mine = Range{0, p_.rows}.share(thread, threads_);
    const Index along = p_.batch_first ? p_.steps : mine.size();
    const Index length = ceil_div(along, ceil_div(along, kChunk)), lines = kChunk / length;
    const Index steps = p_.batch_first ? length : lines, rows = p_.batch_first ? lines : length;
    const Index in_time = ceil_div(p_.steps, steps), count = in_time * ceil_div(mine.size(), rows);
    auto nth = [&](Index n) -> ScanChunk {
      const Index step = (kBackward ? in_time - 1 - n % in_time : n % in_time) * steps;
      const Index row = min(mine.begin + n / in_time * rows, mine.end);
      return {p_, {step, min(step + steps, p_.steps)}, {row, min(row + rows, mine.end)}};
    };
    for (Index n = 0; n < count; ++n) use(nth(n), nth(n + 1));
  }

  template <class Step>
  FASTRNN_INLINE void for_each_run(const Step& step) const {
    for (Index at = 0; at < width_; at += kRunFloats) step(Range{at, min(at + kRunFloats, width_)});
  }

  void forward(ScanForward p, const ScanChunk& chunk, const ScanChunk& next, Panels weights,
               Matrix inputs, Matrix sums) const {
    Lookahead ahead(false);
    chunk.expect(ahead, saved_sums_, sums_width_);
    chunk.expect(ahead, p.states, width_), chunk.expect(ahead, p.out, width_);
    next.expect(ahead, p.b, width_);
    ahead.spread_over(work(chunk.size()));
    chunk.for_each([&](Index i, Index, Index, Index at) { copy(inputs[i], x(at), width_); });
    Terms<Panels> product;
    product.add(inputs, weights);
    gemm({sums, kZero, chunk.size(), sums_width_}, product, ahead);

    p.a = sums.data;
    chunk.for_each([&](Index i, Index step, Index row, Index at) FASTRNN_INLINE_LAMBDA {
      if (saved_sums_) copy(saved_sums_ + at * sums_width_, sums[i], sums_width_);
      for_each_run([&](Range columns) FASTRNN_INLINE_LAMBDA {
        Pass::step_forward(p, step, row, columns, i * sums.stride);
      });
    });
  }

  void backward(ScanBackward p, const ScanChunk& chunk, const ScanChunk& next, Panels weights,
                Panels operand, const Target& grad_weights, Matrix grad_x, Matrix grad_sums) const {
    p.a = saved_sums_, p.grad_a = grad_sums.data;
    chunk.for_each<true>([&](Index i, Index step, Index row, Index at) FASTRNN_INLINE_LAMBDA {
      for_each_run([&](Range columns) FASTRNN_INLINE_LAMBDA {
        Pass::step_backward(p, step, row, columns, i * grad_sums.stride);
      });
      operand.pack_row(i, x(at), width_);
    });

    Lookahead ahead(false);
    next.expect(ahead, saved_sums_, sums_width_);
    next.expect(ahead, p.b, width_), next.expect(ahead, p.states, width_);
    next.expect(ahead, p.grad_out, width_), next.expect(ahead, p.grad_b, width_);
    ahead.spread_over(2 * work(chunk.size()));
    Terms<Panels> product;
    product.add(grad_sums, weights);
    gemm({grad_x, kZero, chunk.size(), width_}, product, ahead);
    chunk.for_each([&](Index i, Index, Index, Index at) {  // to what passed through the highway
      add(static_cast<float*>(p.grad_b) + at * width_, grad_x[i], width_);
    });
    gemm_transposed(grad_weights, grad_sums, operand, ahead);
  }

  const ScanLayer& p_;
  const Index width_, sums_width_, threads_;
  float* const saved_sums_;  // [T, B, 3 * W] *, or null
  Arena arena_;
  const Scratch sums_, inputs_;  // of a chunk. In backward, their gradients
};

}  // namespace
}  // namespace fastrnn::cpu
