// Serves 16-bit layers: arrays are widened for the float32 kernels, and their results rounded.
#pragma once

#include "cpu/matrix.h"
#include "cpu/runtime.h"

namespace fastrnn::cpu {
namespace {

using Half = std::uint16_t;

template <class To, class From>
FASTRNN_INLINE To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// A float16's exponent is biased by 112 less than a float's, and it has 13 bits less of mantissa.
constexpr std::uint32_t kRebias = 112 << 23, kInfinity = 0x7f800000, kHalfInfinity = 0x7c00;

FASTRNN_INLINE float from_float16(std::uint32_t half) {
  const std::uint32_t size = half & 0x7fff;
  const std::uint32_t normal = (size << 13) + (size < kHalfInfinity ? kRebias : 2 * kRebias);
  const auto denormal = bit_cast<std::uint32_t>(static_cast<int>(size) * 0x1p-24f);
  return bit_cast<float>((half & 0x8000) << 16 | (size < 0x400 ? denormal : normal));
}

// Drops the last `kDropped` bits, rounding to the nearest, and a tie to even.
template <int kDropped>
FASTRNN_INLINE std::uint32_t round_off(std::uint32_t bits) {
  return (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

FASTRNN_INLINE Half to_float16(float value) {
  const auto bits = bit_cast<std::uint32_t>(value), size = bits & 0x7fffffff;
  const std::uint32_t normal = round_off<13>(size - kRebias);
  // The last place of 1/2 is a float16's smallest number, so the sum rounds as a denormal does.
  const auto denormal = bit_cast<std::uint32_t>(bit_cast<float>(size) + 0.5f) & 0xffff;
  const std::uint32_t half = size < kRebias + (1 << 23) ? denormal
                             : size > kInfinity         ? 0x7e00
                             : normal > kHalfInfinity   ? kHalfInfinity
                                                        : normal;
  return (bits >> 16 & 0x8000) | half;
}

FASTRNN_INLINE Half to_bfloat16(float value) {
  const auto bits = bit_cast<std::uint32_t>(value);
  return (bits & 0x7fffffff) > kInfinity ? 0x7fc0 : round_off<16>(bits);
}

#ifdef __AVX2__
#define FASTRNN_F16C __attribute__((target("f16c")))  // every processor with AVX2 has it
#else
#define FASTRNN_F16C
#endif

FASTRNN_F16C void widen(Format format, float* __restrict to, const Half* __restrict from,
                        Index count) {
  Index i = 0;
  if (format == Format::kBfloat16) {
    for (; i < count; ++i) to[i] = bit_cast<float>(std::uint32_t{from[i]} << 16);
  }
#ifdef __AVX2__
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
  }
#endif
  for (; i < count; ++i) to[i] = from_float16(from[i]);
}

FASTRNN_F16C void narrow(Format format, Half* __restrict to, const float* __restrict from,
                         Index count) {
  Index i = 0;
  if (format == Format::kBfloat16) {
    for (; i < count; ++i) to[i] = to_bfloat16(from[i]);
  }
#ifdef __AVX2__
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
  }
#endif
  for (; i < count; ++i) to[i] = to_float16(from[i]);
}

// Float32 copies of a problem's arrays, which the problem is then pointed at. Forward widens its
// weights itself, a few rows at a time: for a rollout step they are nearly all of the work.
class WideCopies {
 public:
  WideCopies(Forward& p, int gates) : format_(p.format) {
    const Index positions = p.steps * p.rows, state = p.rows * p.hidden;
    add(p.x, positions * p.inputs);
    add(p.b_ih, gates * p.hidden), add(p.b_hh, gates * p.hidden);
    add(p.h0, state), add(p.c0, state);
    add(p.out, positions * p.hidden), add(p.h_n, state), add(p.c_n, state);
    allocate();
  }

  WideCopies(Backward& p, int gates) : format_(p.format) {
    const Index positions = p.steps * p.rows, state = p.rows * p.hidden;
    const Index gate_rows = gates * p.hidden;
    if (p.grad_weights) add(p.x, positions * p.inputs);
    if (p.grad_x) add(p.w_ih, gate_rows * p.inputs);
    if (p.steps > 1 || p.grad_h0) add(p.w_hh, gate_rows * p.hidden);
    add(p.grad_out, positions * p.hidden), add(p.grad_h_n, state), add(p.grad_c_n, state);
    add(p.grad_x, positions * p.inputs), add(p.grad_h0, state), add(p.grad_c0, state);
    add(p.grad_weights, gate_rows * (p.inputs + p.hidden + 2));
    allocate();
  }

  void widen_inputs(int threads) { convert(false, threads); }
  void narrow_outputs(int threads) { convert(true, threads); }

 private:
  static constexpr Index kFloatsPerThread = 1 << 15;

  struct Copy {
    const float** input;  // the problem's field: one of these two
    float** output;
    Half* halves;
    Index count, offset;
  };

  void add(const float*& input, Index count) { add(&input, nullptr, input, count); }
  void add(float*& output, Index count) { add(nullptr, &output, output, count); }

  void add(const float** input, float** output, const float* array, Index count) {
    if (!array) return;
    Half* const halves = reinterpret_cast<Half*>(const_cast<float*>(array));
    copies_[count_++] = {input, output, halves, count, arena_.reserve(count)};
    floats_ += count;
  }

  void allocate() {
    arena_.allocate();
    for (const Copy* copy = copies_; copy < copies_ + count_; ++copy) {
      float* const wide = arena_.data() + copy->offset;
      copy->input ? * copy->input = wide : * copy->output = wide;
    }
  }

  void convert(bool outputs, int available) {
    Index threads = max(min(available, floats_ / kFloatsPerThread), 1);
    auto work = [&](int thread) {
      for (const Copy* copy = copies_; copy < copies_ + count_; ++copy) {
        if (outputs != (copy->output != nullptr)) continue;
        const Range mine = Range{0, copy->count}.share(thread, threads, 2 * kCacheLine);
        float* const wide = arena_.data() + copy->offset + mine.begin;
        outputs ? narrow(format_, copy->halves + mine.begin, wide, mine.size())
                : widen(format_, wide, copy->halves + mine.begin, mine.size());
      }
    };
    if (!in_parallel(threads, work)) in_parallel(threads = 1, work);
  }

  const Format format_;
  Arena arena_;
  Copy copies_[Arena::kMostArrays];
  int count_ = 0;
  Index floats_ = 0;
};

}  // namespace
}  // namespace fastrnn::cpu
