// Compiled once per instruction set, with FASTRNN_ISA naming the result.
//
// The headers below keep everything in an unnamed namespace and use no template of the standard
// library: the linker merges shared inline functions, and could hand AVX-512 code to an older core.
#include "cpu/backward.h"
#include "cpu/forward.h"
#include "cpu/halves.h"

namespace fastrnn::cpu {
namespace {

template <class Pass, class Problem>
bool run_in_float32(const Problem& problem, int threads) {
  Pass pass(problem, threads);
  return in_parallel(pass.plan.threads, [&](int thread) { pass.run(thread); });
}

template <class Pass, class Problem>
bool run_pass(Problem problem, int threads) {
  if (problem.format == Format::kFloat32) return run_in_float32<Pass>(problem, threads);
  WideCopies copies(problem, Pass::Kind::kGates);
  copies.widen_inputs(threads);
  if (!run_in_float32<Pass>(problem, threads)) return false;
  copies.narrow_outputs(threads);
  return true;
}

template <template <template <class> class> class Pass, class Problem>
bool run_cell(const Problem& problem, int threads) {
  switch (problem.cell) {
    case CellKind::kLstm:
      return run_pass<Pass<Lstm>>(problem, threads);
    case CellKind::kGru:
      return run_pass<Pass<Gru>>(problem, threads);
  }
  __builtin_unreachable();
}

}  // namespace

extern const Kernels FASTRNN_ISA{run_cell<ForwardPass>, run_cell<BackwardPass>};

}  // namespace fastrnn::cpu
