#include "cpu/runtime.h"

#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace fastrnn::cpu {
namespace {

// Floats left after each array of an arena, where AddressSanitizer sees an overrun.
constexpr Index kGap = kCacheLine;

OpenMp omp{};

// Gradients that fade over a long sequence pass through the denormals, where x86 cores multiply
// up to a hundred times slower. The thread's own setting comes back afterwards.
struct FlushDenormals {
#ifdef __x86_64__
  static constexpr unsigned kFlushToZero = 0x8000, kDenormalsAreZero = 0x40;  // MXCSR bits
  const unsigned before = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(before | kFlushToZero | kDenormalsAreZero); }
  ~FlushDenormals() { _mm_setcsr(before); }
#endif
};

struct Job {
  int threads;
  void (*work)(void*, int);
  void* context;
  bool ran = false;

  void work_as(int thread) {
    [[maybe_unused]] FlushDenormals scope;
    work(context, thread);
    if (thread == 0) ran = true;
  }
};

}  // namespace

void use_openmp(const OpenMp& openmp) { omp = openmp; }

bool run_parallel(int threads, void (*work)(void*, int), void* context) {
  Job job{threads, work, context};
  if (threads == 1) {
    job.work_as(0);
  } else if (omp.parallel) {
    // OpenMP may grant fewer threads: inside another parallel region, or under a thread limit.
    auto enter = [](void* pointer) {
      Job& job = *static_cast<Job*>(pointer);
      if (omp.num_threads() == job.threads) job.work_as(omp.thread_num());
    };
#ifdef _WIN32
    omp.next_team_size(threads);
    omp.parallel(true, 1, enter, &job);
#else
    omp.parallel(enter, &job, threads, 0);
#endif
  }
  return job.ran;
}

void barrier() { omp.barrier(); }

void expect_first_write([[maybe_unused]] void* data, [[maybe_unused]] Index floats) {
#ifdef MADV_HUGEPAGE
  // Large arrays come fresh from the system on every call, and fault once a page.
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const auto begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const auto end = (address + floats * sizeof(float)) / kHugePage * kHugePage;
  if (data && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Arena::Arena() = default;

Index Arena::reserve(Index floats) {
  const Index begin = floats_;
  if (arrays_ < kMostArrays) ends_[arrays_++] = begin + floats;
  floats_ += (floats + kCacheLine - 1) / kCacheLine * kCacheLine + kGap;
  return begin;
}

void Arena::allocate() {
  // Aligned here: glibc's aligned blocks leave splinters, which keep it from using them again.
  constexpr std::uintptr_t kAlignment = kCacheLine * sizeof(float);
  block_ = ::operator new(floats_ * sizeof(float) + kAlignment);
  data_ =
      reinterpret_cast<float*>((reinterpret_cast<std::uintptr_t>(block_) | (kAlignment - 1)) + 1);
  expect_first_write(data_, floats_);
#ifdef __SANITIZE_ADDRESS__
  for (int i = 0; i < arrays_; ++i)
    ASAN_POISON_MEMORY_REGION(data_ + ends_[i], kGap * sizeof(float));
#endif
}

Arena::~Arena() { ::operator delete(block_); }

}  // namespace fastrnn::cpu
