// Stands in for csrc/cuda/kernels/ptx.cuh, and for what CUDA builds into the language.
#pragma once

#include "cells.h"
#include "threads.h"

#define FASTRNN_UNROLL
#define FASTRNN_KEEP_LOOP
#define __global__
#define __launch_bounds__(threads, ...) __attribute__((used))
#define __syncthreads() emulator::block_barrier()
#define threadIdx (emulator::Index{emulator::thread()})
#define blockIdx (emulator::Index{emulator::block()})

// Defines the entry point that the mock driver calls, and what it knows of the kernel.
#define EMULATE(name, bounds)                        \
  extern "C" const emulator::Kernel emulated_##name{ \
      bounds, emulator::problem_bytes(name),         \
      [](void** arguments) { emulator::call(name, arguments); }};

namespace emulator {

struct Index {
  unsigned x;
};

template <class Problem, class... Steps>
constexpr unsigned problem_bytes(void (*)(Problem, Steps...)) {
  static_assert(sizeof(Problem) % sizeof(void*) == 0);
  return sizeof(Problem);
}

template <class Problem, class... Steps>
void call(void (*kernel)(Problem, Steps...), void** arguments) {
  const Problem& problem = *static_cast<Problem*>(arguments[0]);
  const int* steps = static_cast<int*>(arguments[1]);
  if constexpr (sizeof...(Steps) == 0) kernel(problem);
  if constexpr (sizeof...(Steps) == 1) kernel(problem, steps[0]);
  if constexpr (sizeof...(Steps) == 2) kernel(problem, steps[0], steps[1]);
}

}  // namespace emulator

namespace fastrnn::cuda {

using Word = unsigned;

struct alignas(16) Piece {
  Word words[4];
};

inline Word __float_as_uint(float x) { return __builtin_bit_cast(Word, x); }
inline float __uint_as_float(Word x) { return __builtin_bit_cast(float, x); }

inline float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
inline float fabsf(float x) { return __builtin_fabsf(x); }

template <class Layout>
Layout& shared_memory() {
  static_assert(sizeof(Layout) <= 48 << 10);
  return *static_cast<Layout*>(emulator::static_shared_memory(sizeof(Layout)));
}

inline Piece* dynamic_shared_memory() {
  return static_cast<Piece*>(emulator::dynamic_shared_memory());
}

inline unsigned short round_to_float16(float x) {
  return __builtin_bit_cast(unsigned short, static_cast<_Float16>(x));
}

inline unsigned short round_to_bfloat16(float x) {  // ties go to even
  const Word bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float widen_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

inline Word pack_float16(float low, float high) {
  return round_to_float16(low) | Word{round_to_float16(high)} << 16;
}

inline float fast_exp2(float x) { return __builtin_exp2f(x); }
inline float fast_reciprocal(float x) { return 1.0f / x; }

inline float exchange(float x, int bits) {
  return __uint_as_float(emulator::share(__float_as_uint(x))[(threadIdx.x % 32) ^ bits]);
}

inline Word ballot(bool vote) {
  const Word* votes = emulator::share(vote);
  Word bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}

template <class T>
T opaque(T address) {
  return address;
}

inline float pinned(float x) { return x; }

template <class To, class T>
void load_if(bool wanted, To& to, const T* from) {
  if (wanted) to = *from;
}

template <class T>
void store_if(bool wanted, T* to, const T& value) {
  if (wanted) *to = value;
}

template <class T>
void load_fresh_if(bool wanted, T& to, const T* from) {
  load_if(wanted, to, from);
  emulator::count_fresh_bytes(wanted ? sizeof(T) : 0);
}

// One block stops here, so that the others read whatever its other warps have yet to write.
inline void add_one_and_release(Word* counter) {
  __atomic_fetch_add(counter, 1, __ATOMIC_RELEASE);
  if (blockIdx.x == 0) emulator::give_way();
}

inline Word load_and_acquire(const Word* counter) {
  emulator::poll();
  return __atomic_load_n(counter, __ATOMIC_ACQUIRE);
}

using emulator::fail;

template <emulator::Format kFormat>
void mma(float (&sums)[4], const Word (&a)[4], const Word (&b)[2]) {
  emulator::mma(kFormat, sums, a, b);
}
constexpr auto mma_tf32 = mma<emulator::kTf32>;
constexpr auto mma_float16 = mma<emulator::kFloat16>;
constexpr auto mma_bfloat16 = mma<emulator::kBfloat16>;

}  // namespace fastrnn::cuda
