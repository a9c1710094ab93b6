// Threads and memory for the kernels. Compiled once, for the baseline instruction set.
#pragma once

#include "cpu/problem.h"

namespace fastrnn::cpu {

// Entry points of the OpenMP runtime that torch has loaded. Borrowing its threads keeps a second
// pool from spinning against the first. They are those that GCC calls, and on Windows MSVC's.
struct OpenMp {
#ifdef _WIN32
  void (*parallel)(int condition, int argument_count, void (*)(void*), ...);
#else
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);
#endif
  void (*barrier)();
  int (*thread_num)();
  int (*num_threads)();
  void (*next_team_size)(int threads);  // on Windows only
};

void use_openmp(const OpenMp& openmp);

// Calls `work(context, thread)` on exactly `threads` threads, or on none and returns false.
bool run_parallel(int threads, void (*work)(void* context, int thread), void* context);

// The same for `work(thread)`. Each build of the kernels has its own copy.
template <class Work>
static bool in_parallel(int threads, Work work) {
  auto call = [](void* context, int thread) { (*static_cast<Work*>(context))(thread); };
  return run_parallel(threads, call, &work);
}

// Waits for every thread of a `run_parallel` with more than one.
void barrier();

// Asks for huge pages behind a large array that is about to be written for the first time.
void expect_first_write(void* data, Index floats);

// Uninitialised floats for several arrays, in one allocation. glibc keeps a freed block for the
// next call, but hands several that add up to twice the largest back to the system, and each of
// their pages then faults again.
class Arena {
 public:
  static constexpr int kMostArrays = 12;

  Arena();
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Returns where an array will begin in `data`, on a cache line.
  Index reserve(Index floats);

  // Comes once, after the last `reserve`.
  void allocate();

  __attribute__((always_inline)) float* data() const { return data_; }

 private:
  Index ends_[kMostArrays], floats_ = 0;
  int arrays_ = 0;
  void* block_ = nullptr;
  float* data_ = nullptr;
};

}  // namespace fastrnn::cpu
