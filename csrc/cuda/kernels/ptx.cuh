// All that is not plain C++. The emulator in the tests replaces this file, and no other.
#pragma once

#include "cells.h"

#define FASTRNN_UNROLL _Pragma("unroll")
#define FASTRNN_KEEP_LOOP _Pragma("unroll 1")

namespace fastrnn::cuda {

using Word = unsigned;

struct alignas(16) Piece {
  Word words[4];
};

// The block's one `Layout`, of at most 48 KiB.
template <class Layout>
FASTRNN_INLINE Layout& shared_memory() {
  __shared__ Layout layout;
  return layout;
}

// What the launch has asked for beyond that.
FASTRNN_INLINE Piece* dynamic_shared_memory() {
  extern __shared__ Piece dynamic[];
  return dynamic;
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

FASTRNN_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FASTRNN_INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The `x` of the lane whose number differs from this one's in `bits`.
FASTRNN_INLINE float exchange(float x, int bits) { return __shfl_xor_sync(~0u, x, bits); }

// The same address, which the compiler then takes as it is. It would otherwise move a constant
// offset into the index, and compute an address for each offset.
template <class T>
FASTRNN_INLINE T* opaque(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// The same for an index into shared memory.
FASTRNN_INLINE int opaque(int index) {
  asm("" : "+r"(index));
  return index;
}

// The same value, made just here: the compiler moves neither it nor what follows from it.
FASTRNN_INLINE float pinned(float x) {
  asm volatile("" : "+f"(x));
  return x;
}

// A bit for each lane.
FASTRNN_INLINE Word ballot(bool vote) { return __ballot_sync(~0u, vote); }

// Global loads and stores of a number or of `Slots`, under a predicate. An `if` would become a
// branch with its own copy of the address's arithmetic, and keep a thread's cells from overlapping.
#define FASTRNN_IF(instruction) "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p " instruction "; }"

template <class T>
FASTRNN_INLINE void load_if(bool wanted, T& to, const T* from) {
  const int flag = wanted;
  if constexpr (sizeof(T) == 2) {
    asm volatile(FASTRNN_IF("ld.global.b16 %0, [%2]") : "+h"(to.bits) : "r"(flag), "l"(from));
  } else if constexpr (!__is_class(T)) {
    asm volatile(FASTRNN_IF("ld.global.f32 %0, [%2]") : "+f"(to) : "r"(flag), "l"(from));
  } else if constexpr (sizeof(T) != 16) {
    FASTRNN_UNROLL for (int i = 0; i < sizeof(T) / 4; ++i) {
      load_if(wanted, to.values[i], from->values + i);
    }
  } else {
    auto& [a, b, c, d] = to.values;
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.v4.f32 {%0, %1, %2, %3}, [%5]; }"
        : "+f"(a), "+f"(b), "+f"(c), "+f"(d)
        : "r"(flag), "l"(from));
  }
}

FASTRNN_INLINE void load_if(bool wanted, Word& to, const unsigned char* from) {
  asm volatile(FASTRNN_IF("ld.global.u8 %0, [%2]") : "+r"(to) : "r"(int{wanted}), "l"(from));
}

template <class T>
FASTRNN_INLINE void store_if(bool wanted, T* to, const T& value) {
  const int flag = wanted;
  if constexpr (sizeof(T) == 2) {
    asm volatile(FASTRNN_IF("st.global.b16 [%0], %2")::"l"(to), "r"(flag), "h"(value.bits));
  } else if constexpr (!__is_class(T)) {
    asm volatile(FASTRNN_IF("st.global.f32 [%0], %2")::"l"(to), "r"(flag), "f"(value));
  } else if constexpr (sizeof(T) != 16) {
    FASTRNN_UNROLL for (int i = 0; i < sizeof(T) / 4; ++i) {
      store_if(wanted, to->values + i, value.values[i]);
    }
  } else {
    const auto& [a, b, c, d] = value.values;
    asm volatile(FASTRNN_IF("st.global.v4.f32 [%0], {%2, %3, %4, %5}")::"l"(to), "r"(flag), "f"(a),
                 "f"(b), "f"(c), "f"(d));
  }
}

// Loads a number or a `Piece` from L2, so that it sees what another block has written. L1 is not
// kept coherent.
template <class T>
FASTRNN_INLINE void load_fresh_if(bool wanted, T& to, const T* from) {
  const int flag = wanted;
  if constexpr (sizeof(T) == 2) {
    asm volatile(FASTRNN_IF("ld.global.cg.b16 %0, [%2]") : "+h"(to.bits) : "r"(flag), "l"(from));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile(FASTRNN_IF("ld.global.cg.f32 %0, [%2]") : "+f"(to) : "r"(flag), "l"(from));
  } else {
    auto& [a, b, c, d] = to.words;
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%5]; }"
        : "+r"(a), "+r"(b), "+r"(c), "+r"(d)
        : "r"(flag), "l"(from));
  }
}

// Atomics among all blocks of the card, with the orders of C++.
FASTRNN_INLINE void add_one_and_release(Word* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

FASTRNN_INLINE Word load_and_acquire(const Word* counter) {
  Word value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Prints the message and stops the kernel. As after one of torch's own device-side assertions, each
// later call on the device is an error, so nobody can read a half-made result.
FASTRNN_INLINE void fail(const char* message) {
  __assertfail(message, "fastrnn", 0, "", 1);
  __builtin_unreachable();
}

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
FASTRNN_MMA(mma_bfloat16, "m16n8k16", "bf16")
#if __CUDA_ARCH__ >= 800
FASTRNN_MMA(mma_float16, "m16n8k16", "f16")
#else
// sm_75 has only float16, at half the depth.
FASTRNN_INLINE void mma_float16(float (&sums)[4], const Word (&a)[4], const Word (&b)[2]) {
  FASTRNN_UNROLL for (int i = 0; i < 2; ++i) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
  }
}
#endif

}  // namespace fastrnn::cuda
