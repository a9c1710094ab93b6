// Each warp runs as far as it can before the next one starts, and so does each block. That is the
// worst order for a kernel that lacks a barrier or a meeting. This file is never instrumented: it
// tells ThreadSanitizer that a block's barrier orders memory, and that nothing else here does.
#include "threads.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <vector>

#include "mma.h"

extern "C" {
long mock_fresh_bytes = 0;  // that kernels have loaded past L1
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}

namespace emulator {
namespace {

constexpr unsigned kWarp = 32, kStackBytes = 256 << 10, kSwitchWithoutOrder = 1;
constexpr char kNan = ~0;  // in every format

constexpr unsigned kMostIdleRounds = 1000;  // in which every block polls in vain: then it is a hang

enum class Waits { kForEver, kForWarp, kForBlock, kForGrid, kForLaunch };

struct Fiber {
  void* jump[5];
  void* tsan;
  Waits waits;
  unsigned barriers, polls;  // the polls are those since its last barrier
};

// What the lanes of a block's running warp have brought to an instruction that they share.
struct Warp {
  void (*execute)(Warp&);
  Format format;
  Fragments lanes[kWarp];
  std::array<unsigned, kWarp> given, shared;
};

struct Block {
  unsigned index, thread;  // the thread that runs now, or next
  Waits waits;             // as the warps before that thread's do
  Warp warp;
  std::deque<Fiber> fibers;
  std::vector<char> static_shared, dynamic_shared;  // of exact sizes, for AddressSanitizer
  char barriers[2];  // addresses that stand for an order, to ThreadSanitizer
};

struct {
  const Kernel* kernel;
  void** arguments;
  Block* block;
  unsigned idle_rounds;
  char start, end;  // as `Block::barriers`
} now;

Fiber scheduler;
std::deque<Block> blocks;  // one for each that runs at once

void acquire(char& order) { __tsan_acquire ? __tsan_acquire(&order) : void(); }
void release(char& order) { __tsan_release ? __tsan_release(&order) : void(); }
Fiber& me() { return now.block->fibers[now.block->thread]; }

[[gnu::noinline]] void jump(Fiber& to) { __builtin_longjmp(to.jump, 1); }

// Unlike swapcontext, this makes no system call.
[[gnu::noinline]] void switch_to(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.jump)) return;
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.tsan, kSwitchWithoutOrder);
  jump(to);
}

void wait(Waits what) {
  me().waits = what;
  switch_to(me(), scheduler);
}

void live() {
  for (;;) {
    wait(Waits::kForLaunch);
    acquire(now.start);
    now.kernel->run(now.arguments);
    release(now.end);
  }
}

[[gnu::noinline]] void add_fiber() {
  auto& fibers = now.block->fibers;
  now.block->thread = fibers.size();
  fibers.emplace_back().tsan = __tsan_create_fiber ? __tsan_create_fiber(0) : nullptr;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, live, 0);
  if (!__builtin_setjmp(scheduler.jump)) setcontext(&context);
}

void begin(Block& block, unsigned index, Grid grid) {
  now.block = &block;
  while (block.fibers.size() < grid.threads) add_fiber();
  for (Fiber& fiber : block.fibers) fiber.barriers = fiber.polls = 0;
  block.index = index, block.thread = 0, block.waits = Waits::kForGrid;
  block.static_shared = std::vector<char>();
  block.dynamic_shared = std::vector<char>(grid.shared_bytes, kNan);
}

// Runs a block until it ends, fails, or waits for another, and says which. The lanes of a warp must
// come to the same instruction, and the warps to the same barrier.
Waits advance(Block& block, unsigned threads) {
  for (now.block = &block;;) {
    switch_to(scheduler, me());
    const Waits waits = me().waits;
    if (waits == Waits::kForGrid || waits == Waits::kForEver) return waits;
    if (waits != block.fibers[block.thread / kWarp * kWarp].waits) return Waits::kForEver;
    if (++block.thread % kWarp) continue;
    now.idle_rounds = 0;
    if (waits == Waits::kForWarp) {
      block.warp.execute(block.warp), block.thread -= kWarp;
      continue;
    }
    if (block.thread > kWarp && waits != block.waits) return Waits::kForEver;
    block.waits = waits;
    if (block.thread < threads) continue;
    if (waits == Waits::kForLaunch) return waits;
    block.thread = 0;
  }
}

// Runs `count` blocks together.
bool run_blocks(Grid grid, unsigned first, unsigned count) {
  if (blocks.size() < count) blocks.resize(count);
  std::vector<Block*> running;
  for (unsigned i = first; i < first + count; ++i) {
    running.push_back(&blocks[i - first]);
    begin(*running.back(), grid.last_block_first ? grid.blocks - 1 - i : i, grid);
  }
  release(now.start);
  for (now.idle_rounds = 0; !running.empty(); ++now.idle_rounds) {
    if (now.idle_rounds == kMostIdleRounds) return std::fputs("A kernel hangs.\n", stderr), false;
    for (auto block = running.begin(); block != running.end();) {
      const Waits waits = advance(**block, grid.threads);
      if (waits == Waits::kForEver) return false;
      block = waits == Waits::kForLaunch ? running.erase(block) : block + 1;
    }
  }
  acquire(now.end);
  return true;
}

}  // namespace

bool run_grid(const Kernel& kernel, void** arguments, Grid grid) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  scheduler.tsan = __tsan_get_current_fiber ? __tsan_get_current_fiber() : nullptr;
  now.kernel = &kernel, now.arguments = arguments;
  const unsigned together = grid.cooperative ? grid.blocks : 1;
  for (unsigned first = 0; first < grid.blocks; first += together) {
    if (!run_blocks(grid, first, together)) return blocks.clear(), false;
  }
  return true;
}

unsigned thread() { return now.block->thread; }
unsigned block() { return now.block->index; }
void* dynamic_shared_memory() { return now.block->dynamic_shared.data(); }

void* static_shared_memory(unsigned bytes) {
  auto& shared = now.block->static_shared;
  if (shared.empty()) shared.assign(bytes, kNan);
  if (shared.size() != bytes) std::abort();
  return shared.data();
}

void block_barrier() {
  // Two in turn, or a warp that has run on to the next barrier would seem ordered with the others.
  char& order = now.block->barriers[me().barriers++ % 2];
  me().polls = 0;
  release(order);
  wait(Waits::kForBlock);
  acquire(order);
}

void give_way() { wait(Waits::kForGrid); }

void poll() {
  if (me().polls++) give_way();
}

void count_fresh_bytes(unsigned bytes) { mock_fresh_bytes += bytes; }

void fail(const char* message) {
  std::fprintf(stderr, "%s\n", message);
  wait(Waits::kForEver);
}

void mma(Format format, float* sums, const unsigned* a, const unsigned* b) {
  Warp& warp = now.block->warp;
  warp.format = format;
  warp.lanes[thread() % kWarp] = {sums, a, b};
  warp.execute = [](Warp& warp) { emulated_mma(warp.format, warp.lanes); };
  wait(Waits::kForWarp);
}

const unsigned* share(unsigned word) {
  Warp& warp = now.block->warp;
  warp.given[thread() % kWarp] = word;
  // A lane runs on to its next instruction before its neighbour has read this one's.
  warp.execute = [](Warp& warp) { warp.shared = warp.given; };
  wait(Waits::kForWarp);
  return warp.shared.data();
}

}  // namespace emulator
