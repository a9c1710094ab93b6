// Threads and memory for the kernels. Compiled once, for the baseline instruction set.
#pragma once

#include "cpu/problem.h"

namespace fastrnn::cpu {

// Entry points of the OpenMP runtime that torch has loaded. Borrowing its threads keeps a second
// pool from spinning against the first.
struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);
  void (*barrier)();
  int (*thread_num)();
  int (*num_threads)();
};

void use_openmp(const OpenMp& openmp);

// Calls `work(context, thread)` on exactly `threads` threads, or on none and returns false.
bool run_parallel(int threads, void (*work)(void* context, int thread), void* context);

// Waits for every thread of a `run_parallel` with more than one.
void barrier();

// Asks for huge pages behind a large array that is about to be written for the first time.
void expect_first_write(void* data, Index floats);

// Uninitialised floats, aligned to a cache line.
class Buffer {
 public:
  explicit Buffer(Index floats);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  float* const data;
};

}  // namespace fastrnn::cpu
