// The scans, forward and backward. Each reads and writes its arrays once, in the order of memory.
//
// Units never mix, so a thread takes a block of rows and columns through all steps, and waits for
// no other. The running state is kept in the array that ends up holding it: `h_n`, or `grad_h0`.
#pragma once

#include "cpu/bundle.h"
#include "cpu/halves.h"
#include "cpu/runtime.h"
#include "cpu/scan_problem.h"
#include "scans.h"

namespace fastrnn::cpu {
namespace {

// Complex numbers in a bundle, each a real part and then an imaginary part.
template <class Reals>
struct Complex : Reals {
  Complex() = default;
  FASTRNN_INLINE Complex(Reals reals) : Reals(reals) {}

  friend FASTRNN_INLINE Complex operator*(Complex a, Complex b) {
    const Vec* factor = b.parts;
    FASTRNN_UNROLL for (Vec& part : a.parts) part = product(part, *factor++, Lanes());
    return a;
  }

  FASTRNN_INLINE Complex conj() const {
    Complex result = *this;
    FASTRNN_UNROLL for (Vec& part : result.parts) part *= signs(Lanes());
    return result;
  }

 private:
  using Lanes = std::make_integer_sequence<int, kLanes>;

  template <int... kLane>
  static FASTRNN_INLINE Vec signs(std::integer_sequence<int, kLane...>) {
    return Vec{(kLane % 2 ? -1.0f : 1.0f)...};
  }

  template <int... kLane>
  static FASTRNN_INLINE Vec product(Vec a, Vec b, std::integer_sequence<int, kLane...> lanes) {
    const Vec real{a[kLane & ~1]...}, imaginary{a[kLane | 1]...}, swapped{b[kLane ^ 1]...};
    return real * b - imaginary * signs(lanes) * swapped;
  }
};

template <class Reals, bool kComplex>
struct ScanMath : Math<Reals> {
  static FASTRNN_INLINE Reals conj(Reals x) { return x; }
};

template <class Reals>
struct ScanMath<Reals, true> {
  using Value = Complex<Reals>;
  static FASTRNN_INLINE Value conj(Value x) { return x.conj(); }
};

constexpr Index kRunFloats = 256;  // the most that a thread takes of one row at a time

// Shows a run of an array as floats. Numbers of 16 bits pass through a buffer.
class Run {
 public:
  FASTRNN_INLINE const float* read(Format format, const void* array, Index first, Index count) {
    if (format == Format::kFloat32) return static_cast<const float*>(array) + first;
    widen(format, buffer_, static_cast<const Half*>(array) + first, count);
    return buffer_;
  }

  // Returns where to write the run. `finish` must follow.
  FASTRNN_INLINE float* write(Format format, void* array, Index first) {
    return format == Format::kFloat32 ? static_cast<float*>(array) + first : buffer_;
  }

  FASTRNN_INLINE void finish(Format format, void* array, Index first, Index count) {
    if (format == Format::kFloat32) return;
    narrow(format, static_cast<Half*>(array) + first, buffer_, count);
  }

 private:
  alignas(Vec) float buffer_[kRunFloats];
};

// What both passes of a scan share: its constants, its indices, and the loops over a call.
template <template <class> class Kind>
struct ScanPass {
  using Constants = Kind<Math<Bundle<1>>>;
  static constexpr int kCoefficients = Constants::kCoefficients;
  static constexpr bool kFixed = Constants::kFixed, kGated = Constants::kGated;
  template <class Reals>
  using MathOf = ScanMath<Reals, Constants::kComplex>;

  static FASTRNN_INLINE Index position(const ScanLayer& p, Index step, Index row) {
    return p.batch_first ? row * p.steps + step : step * p.rows + row;
  }

  // Where a position begins in `a`, and in its gradient.
  static FASTRNN_INLINE Index in_a(const ScanLayer& p, Index step, Index row) {
    return position(p, step, row) * kCoefficients * p.width;
  }

  // The runs of `a` and `b` at one position, which begin at `first_a` and `first_b`.
  class Inputs {
   public:
    FASTRNN_INLINE Inputs(const ScanLayer& p, Index first_a, Index first_b, Range columns,
                          bool with_b) {
      const Index count = columns.size();
      FASTRNN_UNROLL for (int i = 0; i < kCoefficients; ++i) {
        a_[i] = kFixed ? static_cast<const float*>(p.a) + columns.begin
                       : runs_[i].read(p.format, p.a, first_a + i * p.width, count);
      }
      b_ = with_b ? runs_[kCoefficients].read(p.format, p.b, first_b, count) : kZeros;
    }

    template <class Reals>
    FASTRNN_INLINE Kind<MathOf<Reals>> scan(Index at, Index floats) const {
      typename MathOf<Reals>::Value a[kCoefficients];
      FASTRNN_UNROLL for (int i = 0; i < kCoefficients; ++i) a[i] = Reals::load(a_[i] + at, floats);
      return {a, Reals::load(b_ + at, floats)};
    }

   private:
    Run runs_[kCoefficients + 1];
    const float *a_[kCoefficients], *b_;
  };

  // Calls `work(nth, row, columns)` for every run of every row, with `nth` rising from 0 to T - 1.
  template <class Work>
  static bool for_each_run(const ScanLayer& p, int available, const Work& work) {
    constexpr Index kFloatsPerThread = 1 << 15;  // less takes no longer than waking a thread
    const Index worthwhile = p.steps * p.rows * p.width * kCoefficients / kFloatsPerThread;
    const Index threads = max(min(available, worthwhile), 1), down = min(threads, p.rows);
    const Index across = min(threads / down, ceil_div(p.width, kCacheLine));
    return in_parallel(down * across, [&](int thread) {
      const Range rows = Range{0, p.rows}.share(thread / across, down);
      const Range columns = Range{0, p.width}.share(thread % across, across, kCacheLine);
      const Index together = p.batch_first ? 1 : rows.size();
      for (Index first = rows.begin; first < rows.end; first += together) {
        for (Index nth = 0; nth < p.steps; ++nth) {
          for (Index row = first; row < first + together; ++row) {
            for (Index at = columns.begin; at < columns.end; at += kRunFloats) {
              work(nth, row, Range{at, min(at + kRunFloats, columns.end)});
            }
          }
        }
      }
    });
  }

  // For a state that is zero, since its boundary is closed. It is read in place of the state, and
  // never multiplied with it, so that a NaN stays in its episode.
  alignas(Vec) static constexpr float kZeros[kRunFloats] = {};

  static FASTRNN_INLINE bool is_closed(const ScanForward& p, Index boundary, Index row) {
    return (p.done && boundary > 0 && p.done[position(p, boundary - 1, row)]) ||
           (p.reset && boundary < p.steps && p.reset[position(p, boundary, row)]);
  }

  // Takes one run through one step. The position begins at `in_a` in `p.a`.
  static FASTRNN_INLINE void step_forward(const ScanForward& p, Index step, Index row,
                                          Range columns, Index in_a) {
    const Index here = position(p, step, row), count = columns.size();
    const Index first = here * p.width + columns.begin, in_state = row * p.width + columns.begin;
    const bool closed = is_closed(p, step, row);
    float* const state = p.h_n + in_state;
    const float* const before = closed ? kZeros : step ? state : p.h0 + in_state;
    const Inputs inputs(p, in_a + columns.begin, first, columns, true);
    Run run;
    float* const out = run.write(p.format, p.out, first);
    float* const saved = kGated && p.states ? static_cast<float*>(p.states) + first : nullptr;
    for_each_bundle({0, count}, [&](auto reals, Index at, Index floats) FASTRNN_INLINE_LAMBDA {
      using Reals = decltype(reals);
      using Value = typename MathOf<Reals>::Value;
      const auto scan = inputs.template scan<Reals>(at, floats);
      const Value h = scan.decay * Value(Reals::load(before + at, floats)) + scan.drive;
      h.store(state + at, floats);
      if (saved) h.store(saved + at, floats);
      scan.output(h).store(out + at, floats);
    });
    run.finish(p.format, p.out, first, count);

    const bool is_last = step == p.steps - 1, ends = is_last && is_closed(p, p.steps, row);
    if (ends) zero(state, count);
    if (p.closed && columns.begin == 0) {
      p.closed[step * p.rows + row] = closed;
      if (is_last) p.closed[p.steps * p.rows + row] = ends;
    }
  }

  // Takes one run back through one step. The position begins at `in_grad_a` in `p.grad_a`.
  static FASTRNN_INLINE void step_backward(const ScanBackward& p, Index step, Index row,
                                           Range columns, Index in_grad_a) {
    const Index here = position(p, step, row), count = columns.size();
    const Index first = here * p.width + columns.begin, in_state = row * p.width + columns.begin;
    const bool is_last = step == p.steps - 1, closed = p.closed[step * p.rows + row];
    float* const carry = p.grad_h0 + in_state;
    const bool has_later = !p.closed[(step + 1) * p.rows + row] && (!is_last || p.grad_h_n);
    const float* const later = !has_later ? kZeros : is_last ? p.grad_h_n + in_state : carry;

    const Inputs inputs(p, in_a(p, step, row) + columns.begin, first, columns, kGated);
    Run before_run, grad_out_run, grad_b_run, grad_a_runs[kCoefficients];
    const float* before = closed ? kZeros : p.h0 + in_state;
    if (step && !closed) {
      const Index earlier = position(p, step - 1, row) * p.width + columns.begin;
      before = before_run.read(kGated ? Format::kFloat32 : p.format, p.states, earlier, count);
    }
    const float* const grad_out = grad_out_run.read(p.format, p.grad_out, first, count);
    float *const grad_b = grad_b_run.write(p.format, p.grad_b, first), *grad_a[kCoefficients];
    FASTRNN_UNROLL for (int i = 0; i < kCoefficients; ++i) {
      grad_a[i] = kFixed ? static_cast<float*>(p.grad_a) + in_state
                         : grad_a_runs[i].write(p.format, p.grad_a,
                                                in_grad_a + i * p.width + columns.begin);
    }
    const float* const sums = is_last ? kZeros : grad_a[0];  // of a fixed scan's later steps

    for_each_bundle({0, count}, [&](auto reals, Index at, Index floats) FASTRNN_INLINE_LAMBDA {
      using Reals = decltype(reals);
      using Value = typename MathOf<Reals>::Value;
      const auto scan = inputs.template scan<Reals>(at, floats);
      const Value incoming = Reals::load(grad_out + at, floats);
      const Value grad_h = scan.grad_state(incoming) + Reals::load(later + at, floats);
      (MathOf<Reals>::conj(scan.decay) * grad_h).store(carry + at, floats);
      Value grads[kCoefficients];
      scan.backward(Reals::load(before + at, floats), incoming, grad_h, grads)
          .store(grad_b + at, floats);
      if (kFixed) grads[0] += Reals::load(sums + at, floats);
      FASTRNN_UNROLL for (int i = 0; i < kCoefficients; ++i) grads[i].store(grad_a[i] + at, floats);
    });
    grad_b_run.finish(p.format, p.grad_b, first, count);
    FASTRNN_UNROLL for (int i = 0; i < kCoefficients && !kFixed; ++i) {
      grad_a_runs[i].finish(p.format, p.grad_a, in_grad_a + i * p.width + columns.begin, count);
    }
    if (step == 0 && closed) zero(carry, count);
  }

  static void expect_sequence(const ScanLayer& p, Format format, void* array, Index copies = 1) {
    const Index numbers = p.steps * p.rows * p.width * copies;
    expect_first_write(array, format == Format::kFloat32 ? numbers : numbers / 2);
  }

  static bool solve(const ScanForward& p, int threads) {
    expect_sequence(p, p.format, p.out);
    if (kGated) expect_sequence(p, Format::kFloat32, p.states);
    return for_each_run(p, threads, [p](Index nth, Index row, Range columns) FASTRNN_INLINE_LAMBDA {
      step_forward(p, nth, row, columns, in_a(p, nth, row));
    });
  }

  static bool solve(const ScanBackward& p, int threads) {
    expect_sequence(p, p.format, p.grad_b);
    if (!kFixed) expect_sequence(p, p.format, p.grad_a, kCoefficients);
    return for_each_run(p, threads, [p](Index nth, Index row, Range columns) FASTRNN_INLINE_LAMBDA {
      const Index step = p.steps - 1 - nth;
      step_backward(p, step, row, columns, in_a(p, step, row));
    });
  }
};

}  // namespace
}  // namespace fastrnn::cpu
