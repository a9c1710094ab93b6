// Compiled once per instruction set, with FASTRNN_ISA naming the result.
//
// The headers below keep everything in an unnamed namespace and use no template of the standard
// library: the linker merges shared inline functions, and could hand AVX-512 code to an older core.
#include "cpu/backward.h"
#include "cpu/dispatch.h"
#include "cpu/forward.h"
#include "cpu/halves.h"
#include "cpu/mingru.h"
#include "cpu/scan.h"

namespace fastrnn::cpu {
namespace {

template <class Pass, class Problem>
bool solve_in_float32(const Problem& problem, const typename Pass::Code& code, int threads) {
  Pass pass(problem, code, threads);
  return in_parallel(pass.plan.threads, [&](int thread) { pass.work(thread); });
}

template <class Pass, template <class> class... Cells>
typename Pass::Code find_cell(const char* name, CellList<Cells...>) {
  static constexpr typename Pass::Code kKnown[] = {Pass::template code_for<Cells>()...};
  for (const auto& code : kKnown) {
    if (!__builtin_strcmp(code.cell.name, name)) return code;
  }
  throw_unknown_cell(name);
}

template <class Pass, class Problem>
bool solve(const Problem& given, int threads) {
  const auto code = find_cell<Pass>(given.cell, AllCells());
  if (given.format == Format::kFloat32) return solve_in_float32<Pass>(given, code, threads);
  Problem problem = given;
  WideCopies copies(problem, code.cell.gates);
  copies.widen_inputs(threads);
  if (!solve_in_float32<Pass>(problem, code, threads)) return false;
  copies.narrow_outputs(threads);
  return true;
}

// Backward reads `closed` in place of the masks, which the caller may have overwritten by then.
bool forward(const Forward& p, int threads) {
  for (Index boundary = 0; p.closed && boundary <= p.steps; ++boundary) {
    for (Index row = 0; row < p.rows; ++row) {
      p.closed[boundary * p.rows + row] = is_closed(p, boundary, row);
    }
  }
  return solve<ForwardPass>(p, threads);
}

template <class Problem>
bool solve_scan(const Problem& p, int threads) {
  switch (p.kind) {
    case ScanKind::kScan:
      return ScanPass<Scan>::solve(p, threads);
    case ScanKind::kFixedScan:
      return ScanPass<FixedScan>::solve(p, threads);
    case ScanKind::kComplexScan:
      return ScanPass<ComplexScan>::solve(p, threads);
    case ScanKind::kFixedComplexScan:
      return ScanPass<FixedComplexScan>::solve(p, threads);
    case ScanKind::kMingru:
      return ScanPass<Mingru>::solve(p, threads);
    case ScanKind::kMingruLayer:
      return MingruLayer(p, threads).solve(p);
  }
  throw_unknown_cell("an unknown scan");
}

}  // namespace

extern const Kernels FASTRNN_ISA{forward, solve<BackwardPass>, solve_scan, solve_scan};

}  // namespace fastrnn::cpu
