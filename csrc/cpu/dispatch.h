// The builds of the kernels that this processor can run.
#pragma once

#include <vector>

#include "cpu/problem.h"
#include "cpu/scan_problem.h"

namespace fastrnn::cpu {

// One build of the kernels. A kernel returns false, having written nothing, if it cannot start
// as many threads as it planned for; with one thread it always runs. It may throw bad_alloc.
struct Kernels {
  bool (*forward)(const Forward&, int threads);
  bool (*backward)(const Backward&, int threads);
  bool (*scan_forward)(const ScanForward&, int threads);
  bool (*scan_backward)(const ScanBackward&, int threads);
};

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Fastest first, and never empty.
const std::vector<InstructionSet>& instruction_sets();

}  // namespace fastrnn::cpu
