// The builds of the kernels that this processor can run.
#pragma once

#include <vector>

#include "cpu/problem.h"

namespace fastrnn::cpu {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Fastest first, and never empty.
const std::vector<InstructionSet>& instruction_sets();

}  // namespace fastrnn::cpu
