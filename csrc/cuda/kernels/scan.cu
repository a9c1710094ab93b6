// The scans of scans.h, one launch each way. FASTRNN_CELL names the scan.
//
// A thread keeps one number of one row's state, so a warp reads and writes whole lines. Where that
// gives too few threads to fill the card, several runners share each number, as in a relay race.
// All load a leg of kLeg steps at once. They then take turns at the recurrence itself, which is
// short, and hand the state on through shared memory. So every sum has the order of a plain loop.
#include "cuda/kernels/numerics.cuh"
#include "scans.h"

namespace fastrnn::cuda::scan {

constexpr int kThreads = 256, kLeg = 8;  // as in fastrnn/_kernels/scan/cuda.py

// One part of a complex number. An even lane has the real part, and the next the imaginary part.
struct Part {
  float value;

  Part() = default;
  FASTRNN_INLINE Part(float value) : value(value) {}
  FASTRNN_INLINE explicit operator float() const { return value; }

  friend FASTRNN_INLINE Part operator+(Part a, Part b) { return a.value + b.value; }

  friend FASTRNN_INLINE Part operator*(Part a, Part b) {
    const float other_a = exchange(a.value, 1), other_b = exchange(b.value, 1);
    const bool is_imaginary = thread() % 2;
    const float real = is_imaginary ? other_a : a.value;
    return real * b.value + (is_imaginary ? a.value : -other_a) * other_b;
  }
};

template <bool kComplex>
struct ScanMath : Math {
  static FASTRNN_INLINE float conj(float x) { return x; }
};

template <>
struct ScanMath<true> {
  using Value = Part;
  static FASTRNN_INLINE Part conj(Part x) { return thread() % 2 ? -x.value : x.value; }
};

using Numbers = ScanMath<FASTRNN_CELL<Math>::kComplex>;
using Value = Numbers::Value;
using Kind = FASTRNN_CELL<Numbers>;
constexpr int kCoefficients = Kind::kCoefficients;
constexpr bool kFixed = Kind::kFixed, kGated = Kind::kGated;

template <bool kFirst, class First, class Second>
struct Choose {
  using Type = First;
};
template <class First, class Second>
struct Choose<false, First, Second> {
  using Type = Second;
};

using Coefficient = Choose<kFixed, float, Stored>::Type;
using State = Choose<kGated, float, Stored>::Type;

// The arrays are those of csrc/cpu/scan_problem.h, which describes them.
struct Layer {
  int steps, rows, width;
  int step_stride, row_stride;  // in positions, which serves either `batch_first`
  int runners;                  // a power of two that leaves each a whole warp of the block
  const Coefficient* a;
  const Stored* b;
  const float* h0;
  State* states;
  unsigned char* closed;
};

struct Forward : Layer {
  const unsigned char *done, *reset;
  Stored* out;
  float* h_n;
};

struct Backward : Layer {
  const Stored* grad_out;
  const float* grad_h_n;
  Coefficient* grad_a;
  Stored* grad_b;
  float* grad_h0;
};

struct Batons {
  float values[kThreads];
};

// A thread's number of the state, and its place in that number's relay.
struct Runner {
  const Layer& p;
  int lanes, place, row, unit;
  Index number;  // in a state of [B, W]
  bool inside;
  float& baton;

  FASTRNN_INLINE explicit Runner(const Layer& p)
      : p(p),
        lanes(kThreads / p.runners),
        place(thread() / lanes),
        number(Index{blockIdx.x} * lanes + thread() % lanes),
        inside(number < Index{p.rows} * p.width),
        baton(shared_memory<Batons>().values[thread() % lanes]) {
    row = number / p.width, unit = number - Index{row} * p.width;
  }

  FASTRNN_INLINE Index position(Index step) const {
    return step * p.step_stride + Index{row} * p.row_stride;
  }
  FASTRNN_INLINE Index in_b(Index step) const { return position(step) * p.width + unit; }
  FASTRNN_INLINE Index in_a(Index step, int coefficient) const {
    return (position(step) * kCoefficients + coefficient) * p.width + unit;
  }
  FASTRNN_INLINE unsigned char* closed(Index boundary) const {
    return p.closed + boundary * p.rows + row;
  }

  // Sets `baton = run(baton)` for each runner in turn. The first may then read the result.
  template <class Run>
  FASTRNN_INLINE void relay(const Run& run) const {
    FASTRNN_KEEP_LOOP for (int turn = 0; turn < p.runners; ++turn) {
      if (turn == place) baton = float(run(Value(baton)));
      __syncthreads();
    }
  }
};

// One step's `a` and `b`. They stay as they are stored until all of a leg's loads have started.
struct Inputs {
  Coefficient a[kCoefficients] = {};
  Stored b = {};

  FASTRNN_INLINE void load(const Runner& me, Index step, bool wanted, bool with_b) {
    FASTRNN_UNROLL for (int i = 0; i < kCoefficients && !kFixed; ++i) {
      load_if(wanted, a[i], me.p.a + me.in_a(step, i));
    }
    if (with_b) load_if(wanted, b, me.p.b + me.in_b(step));
  }

  FASTRNN_INLINE Kind scan(float fixed) const {
    Value values[kCoefficients];
    FASTRNN_UNROLL for (int i = 0; i < kCoefficients; ++i) values[i] = kFixed ? fixed : float(a[i]);
    return Kind(values, float(b));
  }
};

FASTRNN_INLINE float fixed_a(const Runner& me) { return kFixed ? float(me.p.a[me.unit]) : 0.0f; }

// The two masks that may close a boundary.
struct Boundary {
  Word done = 0, reset = 0;

  FASTRNN_INLINE void load(const Forward& p, const Runner& me, Index boundary, bool wanted) {
    load_if(wanted & (p.done && boundary > 0), done, p.done + me.position(boundary - 1));
    load_if(wanted & (p.reset && boundary < p.steps), reset, p.reset + me.position(boundary));
  }

  FASTRNN_INLINE bool is_closed() const { return done | reset; }
};

// Calls `use(i)` for each step of a leg, of which `left` or more remain. A warp's lanes agree.
template <class Use>
FASTRNN_INLINE void for_each_step(Index left, const Use& use) {
  FASTRNN_UNROLL for (int i = 0; i < kLeg; ++i) {
    if (i < left) use(i);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) scan_forward(const Forward p) {
  const Runner me(p);
  const float fixed = fixed_a(me);
  const bool saves_closed = me.inside && p.closed && me.unit == 0;
  if (me.place == 0) me.baton = me.inside ? p.h0[me.number] : 0.0f;

  FASTRNN_KEEP_LOOP for (Index lap = 0; lap < p.steps; lap += p.runners * kLeg) {
    const Index first = lap + me.place * kLeg, left = p.steps - first;
    Inputs inputs[kLeg];
    Boundary boundaries[kLeg];
    FASTRNN_UNROLL for (int i = 0; i < kLeg; ++i) {
      inputs[i].load(me, first + i, me.inside & (i < left), true);
      boundaries[i].load(p, me, first + i, me.inside & (i < left));
    }
    Kind scans[kLeg] = {};
    for_each_step(left, [&](int i) { scans[i] = inputs[i].scan(fixed); });

    Value states[kLeg] = {};
    me.relay([&](Value h) {
      for_each_step(left, [&](int i) {
        const Value before = boundaries[i].is_closed() ? Value(0.0f) : h;
        states[i] = h = scans[i].decay * before + scans[i].drive;
      });
      return h;
    });

    for_each_step(left, [&](int i) {
      const Index at = me.in_b(first + i);
      store_if(me.inside, p.out + at, Stored(float(scans[i].output(states[i]))));
      if (kGated) store_if(me.inside && p.states, p.states + at, State(float(states[i])));
      if (saves_closed) *me.closed(first + i) = boundaries[i].is_closed();
    });
  }

  if (me.place != 0 || !me.inside) return;
  Boundary last;
  last.load(p, me, p.steps, true);
  p.h_n[me.number] = last.is_closed() ? 0.0f : me.baton;
  if (saves_closed) *me.closed(p.steps) = last.is_closed();
}

extern "C" __global__ void __launch_bounds__(kThreads) scan_backward(const Backward p) {
  const Runner me(p);
  const float fixed = fixed_a(me), h0 = me.inside ? p.h0[me.number] : 0.0f;
  if (me.place == 0) {
    me.baton = me.inside && p.grad_h_n && !*me.closed(p.steps) ? p.grad_h_n[me.number] : 0.0f;
  }
  Value grad_fixed = 0.0f;

  FASTRNN_KEEP_LOOP for (Index lap = 0; lap < p.steps; lap += p.runners * kLeg) {
    const Index left = p.steps - lap - me.place * kLeg, last = left - 1;  // visits `last - i`
    Inputs inputs[kLeg];
    Word closed[kLeg] = {};
    Stored grad_outs[kLeg] = {};
    State earlier[kLeg] = {};
    FASTRNN_UNROLL for (int i = 0; i < kLeg; ++i) {
      const bool wanted = me.inside & (i < left);
      inputs[i].load(me, last - i, wanted, kGated);
      load_if(wanted, closed[i], me.closed(last - i));
      load_if(wanted, grad_outs[i], p.grad_out + me.in_b(last - i));
      load_if(wanted & (i < last), earlier[i], p.states + me.in_b(last - i - 1));
    }
    Kind scans[kLeg] = {};
    for_each_step(left, [&](int i) { scans[i] = inputs[i].scan(fixed); });

    Value grad_states[kLeg] = {};
    me.relay([&](Value later) {
      for_each_step(left, [&](int i) {
        grad_states[i] = scans[i].grad_state(float(grad_outs[i])) + later;
        const Value passed = Numbers::conj(scans[i].decay) * grad_states[i];
        later = closed[i] ? Value(0.0f) : passed;
      });
      return later;
    });

    for_each_step(left, [&](int i) {
      const float before = closed[i] ? 0.0f : i < last ? float(earlier[i]) : h0;
      Value grad_a[kCoefficients];
      const Value grad_b = scans[i].backward(before, float(grad_outs[i]), grad_states[i], grad_a);
      store_if(me.inside, p.grad_b + me.in_b(last - i), Stored(float(grad_b)));
      if (kFixed) grad_fixed = grad_fixed + grad_a[0];
      FASTRNN_UNROLL for (int k = 0; k < kCoefficients && !kFixed; ++k) {
        store_if(me.inside, p.grad_a + me.in_a(last - i, k), Coefficient(float(grad_a[k])));
      }
    });
  }

  const bool reports = me.place == 0 && me.inside;
  if (reports) p.grad_h0[me.number] = me.baton;
  if constexpr (kFixed) {
    me.relay([&](Value sum) { return me.place == 0 ? grad_fixed : sum + grad_fixed; });
    if (reports) p.grad_a[me.number] = me.baton;
  }
}

}  // namespace fastrnn::cuda::scan
