// The input's products for all steps, before the time loop of row.cu or resident.cu. The rows of a
// team here are positions, and its members never meet.
#include "cuda/kernels/product.cuh"

namespace fastrnn::cuda::team {

extern "C" __global__ void __launch_bounds__(kThreads, 1) project(const Forward p) {
  struct Shared {
    Piece tile[InputProduct::kTilePieces];
    Parts parts;
  };
  Shared& shared = shared_memory<Shared>();
  const Member member(p, p.steps * p.rows);
  project_inputs(p, member, shared.tile, shared.parts, member.rows,
                 [&](int i) { return member.first_row + i; });
}

}  // namespace fastrnn::cuda::team
