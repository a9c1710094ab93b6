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
void poll();      // before each look at memory that another block writes
void give_way();  // to the other blocks
void fail(const char* message);
void count_fresh_bytes(unsigned bytes);  // in `mock_fresh_bytes`

enum Format { kTf32, kFloat16, kBfloat16 };
void mma(Format format, float* sums, const unsigned* a, const unsigned* b);
// Each lane gives the warp a word, and gets those of all 32 lanes.
const unsigned* share(unsigned word);

}  // namespace emulator
