#include "cpu/dispatch.h"

#include <stdexcept>
#include <string>

#include "cpu/features.h"

namespace fastrnn::cpu {

// `kernels.cpp` defines one of these each time that `setup.py` compiles it.
extern const Kernels baseline, avx2, avx512;

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#ifdef __x86_64__
    const X86Features features = x86_features();
    if (features.avx512) found.push_back({"avx512", &avx512});
    if (features.avx2_and_fma) found.push_back({"avx2", &avx2});
#endif
#ifdef __aarch64__
    found.push_back({"neon", &baseline});
#else
    found.push_back({"baseline", &baseline});
#endif
    return found;
  }();
  return sets;
}

void throw_unknown_cell(const char* name) {
  throw std::invalid_argument(std::string("expected a cell of csrc/cells.h, found ") + name);
}

}  // namespace fastrnn::cpu
