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

  // Sets `baton = run(baton)` for each runner in turn. The first may then read the result.
  template <class Run>
  FASTRNN_INLINE void relay(const Run& run) const {
    FASTRNN_KEEP_LOOP for (int turn = 0; turn < p.runners; ++turn) {
      if (turn == place) baton = float(run(Value(baton)));
      __syncthreads();
    }
  }
};

// Where a runner's number lies in each array at one step. Moving to the next step only adds.
struct Cursor {
  Index in_mask, in_closed, in_a, in_b;

  FASTRNN_INLINE Cursor(const Runner& me, Index step)
      : in_mask(step * me.p.step_stride + Index{me.row} * me.p.row_stride),
        in_closed(step * me.p.rows + me.row),
        in_a(in_mask * kCoefficients * me.p.width + me.unit),
        in_b(in_mask * me.p.width + me.unit) {}

  FASTRNN_INLINE Cursor moved(const Layer& p, int steps) const {
    const Index stride = Index{p.step_stride} * p.width;
    Cursor to = *this;
    to.in_mask += steps * p.step_stride, to.in_closed += steps * p.rows;
    to.in_a += steps * kCoefficients * stride, to.in_b += steps * stride;
    return to;
  }
};

// The steps that a runner takes in one lap, forward (+1) or backward (-1). A warp has one leg.
template <int kWay>
struct Leg {
  const Runner& me;
  int left;  // this many steps remain in all, or none
  Cursor start;

  FASTRNN_INLINE Leg(const Runner& me, Index lap)
      : me(me),
        left(me.p.steps - lap - me.place * kLeg),
        start(me, kWay > 0 ? Index{me.p.steps} - left : left - 1) {}

  // Calls `use(i, cursor)` for each step.
  template <class Use>
  FASTRNN_INLINE void for_each(const Use& use) const {
    Cursor at = start;
    FASTRNN_UNROLL for (int i = 0; i < kLeg; ++i) {
      if (i >= left) break;
      use(i, at);
      at = at.moved(me.p, kWay);
    }
  }
};

// One step's `a` and `b`. They stay as they are stored until all of a leg's loads have started.
struct Inputs {
  Coefficient a[kCoefficients] = {};
  Stored b = {};

  FASTRNN_INLINE void load(const Runner& me, const Cursor& at, bool with_b) {
    FASTRNN_UNROLL for (int i = 0; i < kCoefficients && !kFixed; ++i) {
      load_if(me.inside, a[i], me.p.a + at.in_a + Index{i} * me.p.width);
    }
    if (with_b) load_if(me.inside, b, me.p.b + at.in_b);
  }

  FASTRNN_INLINE Kind scan(float fixed) const {
    Value values[kCoefficients];
    FASTRNN_UNROLL for (int i = 0; i < kCoefficients; ++i) values[i] = kFixed ? fixed : float(a[i]);
    return Kind(values, float(b));
  }
};

FASTRNN_INLINE float fixed_a(const Runner& me) { return kFixed ? float(me.p.a[me.unit]) : 0.0f; }

// Without the bound of 1, ptxas spills a few registers to fit one more block on a multiprocessor.
extern "C" __global__ void __launch_bounds__(kThreads, 1) scan_forward(const Forward p) {
  const Runner me(p);
  const float fixed = fixed_a(me);
  const bool has_done = me.inside && p.done, has_reset = me.inside && p.reset;
  const bool saves_closed = me.inside && p.closed && me.unit == 0;
  if (me.place == 0) me.baton = me.inside ? p.h0[me.number] : 0.0f;

  FASTRNN_KEEP_LOOP for (Index lap = 0; lap < p.steps; lap += p.runners * kLeg) {
    const Leg<+1> leg(me, lap);
    Inputs inputs[kLeg];
    Word ended[kLeg] = {}, starts[kLeg] = {};
    leg.for_each([&](int i, const Cursor& at) {
      inputs[i].load(me, at, true);
      const bool has_earlier = i > 0 || leg.left < p.steps;
      load_if(has_done && has_earlier, ended[i], p.done + at.moved(p, -1).in_mask);
      load_if(has_reset, starts[i], p.reset + at.in_mask);
    });
    Kind scans[kLeg] = {};
    leg.for_each([&](int i, const Cursor&) { scans[i] = inputs[i].scan(fixed); });

    Value states[kLeg] = {};
    me.relay([&](Value h) {
      leg.for_each([&](int i, const Cursor&) {
        const Value before = ended[i] | starts[i] ? Value(0.0f) : h;
        states[i] = h = scans[i].decay * before + scans[i].drive;
      });
      return h;
    });

    leg.for_each([&](int i, const Cursor& at) {
      store_if(me.inside, p.out + at.in_b, Stored(float(scans[i].output(states[i]))));
      if (kGated) store_if(me.inside && p.states, p.states + at.in_b, State(float(states[i])));
      if (saves_closed) p.closed[at.in_closed] = (ended[i] | starts[i]) != 0;
    });
  }

  if (me.place != 0 || !me.inside) return;
  const Cursor last(me, p.steps - 1);
  const bool ends = has_done && p.done[last.in_mask];
  p.h_n[me.number] = ends ? 0.0f : me.baton;
  if (saves_closed) p.closed[last.moved(p, 1).in_closed] = ends;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) scan_backward(const Backward p) {
  const Runner me(p);
  const float fixed = fixed_a(me), h0 = me.inside ? p.h0[me.number] : 0.0f;
  const bool leads = me.place == 0 && me.inside;
  if (me.place == 0) {
    const bool is_given = leads && p.grad_h_n && !p.closed[Cursor(me, p.steps).in_closed];
    me.baton = is_given ? p.grad_h_n[me.number] : 0.0f;
  }
  Value grad_fixed = 0.0f;

  FASTRNN_KEEP_LOOP for (Index lap = 0; lap < p.steps; lap += p.runners * kLeg) {
    const Leg<-1> leg(me, lap);
    Inputs inputs[kLeg];
    Word closed[kLeg] = {};
    Stored grad_outs[kLeg] = {};
    State earlier[kLeg] = {};
    leg.for_each([&](int i, const Cursor& at) {
      inputs[i].load(me, at, kGated);
      load_if(me.inside, closed[i], p.closed + at.in_closed);
      load_if(me.inside, grad_outs[i], p.grad_out + at.in_b);
      load_if(me.inside && i + 1 < leg.left, earlier[i], p.states + at.moved(p, -1).in_b);
    });
    Kind scans[kLeg] = {};
    leg.for_each([&](int i, const Cursor&) { scans[i] = inputs[i].scan(fixed); });

    Value grad_states[kLeg] = {};
    me.relay([&](Value later) {
      leg.for_each([&](int i, const Cursor&) {
        grad_states[i] = scans[i].grad_state(float(grad_outs[i])) + later;
        const Value passed = Numbers::conj(scans[i].decay) * grad_states[i];
        later = closed[i] ? Value(0.0f) : passed;
      });
      return later;
    });

    leg.for_each([&](int i, const Cursor& at) {
      const float before = closed[i] ? 0.0f : i + 1 < leg.left ? float(earlier[i]) : h0;
      Value grad_a[kCoefficients];
      const Value grad_b = scans[i].backward(before, float(grad_outs[i]), grad_states[i], grad_a);
      store_if(me.inside, p.grad_b + at.in_b, Stored(float(grad_b)));
      if (kFixed) grad_fixed = grad_fixed + grad_a[0];
      FASTRNN_UNROLL for (int k = 0; k < kCoefficients && !kFixed; ++k) {
        store_if(me.inside, p.grad_a + at.in_a + Index{k} * p.width, Coefficient(float(grad_a[k])));
      }
    });
  }

  if (leads) p.grad_h0[me.number] = me.baton;
  if constexpr (kFixed) {
    me.relay([&](Value sum) { return me.place == 0 ? grad_fixed : sum + grad_fixed; });
    if (leads) p.grad_a[me.number] = me.baton;
  }
}

}  // namespace fastrnn::cuda::scan
