// A GPU's threads, as fibers on the calling thread.
#pragma once

namespace emulator {

struct Kernel {
  unsigned threads;        // its launch bounds
  unsigned problem_bytes;  // of its first argument; up to two ints follow
  void (*run)(void** arguments);
};

struct Grid {
  unsigned blocks, threads, shared_bytes;
  bool cooperative, last_block_first;
};

// Blocks run one after another, from either end. In a cooperative launch, a block that polls in
// vain gives way to the next. Returns false if a thread has failed, or waits for what never comes.
bool run_grid(const Kernel& kernel, void** arguments, Grid grid);

// The rest is for a running kernel.
unsigned thread();
unsigned block();
void* static_shared_memory(unsigned bytes);  // of one size in a kernel
void* dynamic_shared_memory();
void block_barrier();
void poll();  // before each look at memory that another block writes
void fail(const char* message);

enum Format { kTf32, kFloat16, kBfloat16 };
void mma(Format format, float* sums, const unsigned* a, const unsigned* b);
// Each lane gives the warp up to four words, and gets those of all 32 lanes, end to end.
const unsigned* share(const unsigned* words, int count);

// The calling thread's copies of 16 bytes that have not landed.
void defer_copy(void* to, const unsigned* data);
void end_group_of_copies();
void* take_copy(int newest_groups_to_leave, unsigned* data);

}  // namespace emulator
