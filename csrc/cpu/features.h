// Asks an x86-64 processor which vector instructions it has, and its system which it allows.
//
// `__builtin_cpu_supports` would do, but Zig, which compiles for Windows, always answers no to it.
#pragma once

#ifdef __x86_64__
#include <cpuid.h>

namespace fastrnn::cpu {

struct X86Features {
  bool avx2_and_fma, avx512;
};

inline X86Features x86_features() {
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_OSXSAVE)) return {};
  const bool fma = ecx & bit_FMA;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return {};

  // XCR0 has a bit for each group of registers that the system saves when it switches threads.
  constexpr unsigned kYmm = 0x06, kZmm = 0xe6;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
  return {fma && (ebx & bit_AVX2) && (saved & kYmm) == kYmm,
          fma && (ebx & bit_AVX512F) && (saved & kZmm) == kZmm};
}

}  // namespace fastrnn::cpu
#endif
