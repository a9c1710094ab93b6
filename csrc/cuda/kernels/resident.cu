// A block for each 8 rows, on tensor cores: for H up to 128, and many rows.
#include "cuda/kernels/resident.cuh"

namespace fastrnn::cuda::persistent {

extern "C" __global__ void __launch_bounds__(kThreads, 1) resident_forward(const Forward p) {
  ResidentProduct<1> product(p);
  forward(p, product);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) resident_backward(const Backward p) {
  ResidentProduct<kGates> product(p);
  backward(p, product);
}

}  // namespace fastrnn::cuda::persistent
