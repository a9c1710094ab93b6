// All that is not plain C++. The emulator in the tests replaces this file, and no other.
#pragma once

#include "cells.h"

#define FASTRNN_UNROLL _Pragma("unroll")

namespace fastrnn::cuda {

using Word = unsigned;

struct alignas(16) Piece {
  Word words[4];
};

FASTRNN_INLINE Piece* shared_memory() {
  extern __shared__ Piece pieces[];
  return pieces;
}

// To nearest, since tensor cores would truncate, which biases every product. The 13 bits
// that tf32 lacks are left unspecified.
FASTRNN_INLINE Word round_to_tf32(float x) {
  Word rounded;
  asm volatile("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}

FASTRNN_INLINE unsigned short round_to_float16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

FASTRNN_INLINE unsigned short round_to_bfloat16(float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

FASTRNN_INLINE float widen_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

FASTRNN_INLINE Word pack_float16(float low, float high) {
  Word pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// To two floats' bits. Volatile, or weights would be widened before the time loop, and spill.
FASTRNN_INLINE void unpack_float16(Word pair, Word& low, Word& high) {
  asm volatile("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
               : "=r"(low), "=r"(high)
               : "r"(pair));
}

FASTRNN_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FASTRNN_INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FASTRNN_INLINE Word warp_max(Word x) { return __reduce_max_sync(~0u, x); }

// sums[16, 8] += a[16, 8 words] b[8 words, 8], across a warp. A word is one tf32 or two halves.
// With g = lane / 4 and t = lane % 4, a lane holds:
//
//   a:    (g, t)   (g + 8, t)   (g, t + 4)   (g + 8, t + 4)
//   b:    (t, g)   (t + 4, g)
//   sums: (g, 2t)  (g, 2t + 1)  (g + 8, 2t)  (g + 8, 2t + 1)
#define FASTRNN_MMA(name, shape, type)                                                  \
  FASTRNN_INLINE void name(float (&sums)[4], const Word(&a)[4], const Word(&b)[2]) {    \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));   \
  }
FASTRNN_MMA(mma_tf32, "m16n8k8", "tf32")
FASTRNN_MMA(mma_float16, "m16n8k16", "f16")
FASTRNN_MMA(mma_bfloat16, "m16n8k16", "bf16")

// From global to shared memory. A thread's copies have landed only once it has waited for them.
FASTRNN_INLINE void start_copy(Piece* to, const Piece* from) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(to));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
}

FASTRNN_INLINE void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kNewestGroups>
FASTRNN_INLINE void wait_for_copies_except() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kNewestGroups) : "memory");
}

}  // namespace fastrnn::cuda
