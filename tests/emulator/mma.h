// `mma.sync` of the shapes m16n8k8 (tf32) and m16n8k16 (16 bits). test_mma.py checks its layouts.
#pragma once

#include "threads.h"

namespace emulator {

// One lane's registers: four sums, four words of a, and two of b.
struct Fragments {
  float* sums;
  const unsigned *a, *b;
};

// Element 0 of a word, or in 16 bits element 1. Tensor cores ignore what tf32 has no room for.
inline float element(Format format, unsigned word, int which) {
  if (format == kTf32) return __builtin_bit_cast(float, word & 0xffffe000);
  const unsigned short half = word >> 16 * which;
  if (format == kFloat16) return __builtin_bit_cast(_Float16, half);
  return __builtin_bit_cast(float, unsigned{half} << 16);
}

extern "C" [[gnu::used]] inline void emulated_mma(Format format, const Fragments* lanes) {
  const int per_word = format == kTf32 ? 1 : 2;
  float a[16][16], b[16][8], product[16][8];
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane >> 2, member = lane & 3;
    for (int e = 0; e < per_word; ++e) {
      for (int r = 0; r < 4; ++r) {
        const int k = (member + 4 * (r >> 1)) * per_word + e;
        a[group + 8 * (r & 1)][k] = element(format, lanes[lane].a[r], e);
      }
      for (int r = 0; r < 2; ++r) {
        b[(member + 4 * r) * per_word + e][group] = element(format, lanes[lane].b[r], e);
      }
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int n = 0; n < 8; ++n) product[m][n] = a[m][0] * b[0][n];
    for (int k = 1; k < 8 * per_word; ++k) {
      for (int n = 0; n < 8; ++n) product[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int r = 0; r < 4; ++r) {
      lanes[lane].sums[r] += product[(lane >> 2) + 8 * (r >> 1)][2 * (lane & 3) + (r & 1)];
    }
  }
}

}  // namespace emulator
