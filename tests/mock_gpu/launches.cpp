// torch's own kernels and its calls of cuBLAS. They take their place on a stream, and write nothing
// but cuBLAS's workspace.
#include <algorithm>
#include <cstring>

#include "mock.h"

using namespace mock;

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local Configuration next_launch;

cudaError_t launch_torch_kernel(cudaStream_t stream) {
  if (emulator::in_torch_kernel()) return submit(stream, {"a kernel of torch's"});
  return fail(cudaErrorNotSupported, "this op launches a kernel that values.cpp does not wrap");
}

struct Blas {
  int device;
  cudaStream_t stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

// Spoils the start of the workspace, so that a tensor which has taken its place shows the fault.
CUresult multiply_on(cudaStream_t stream, void* workspace, size_t bytes, Work work) {
  constexpr size_t kSpoiledBytes = 4096;
  auto spoil = [=] { return std::memset(workspace, ~0, std::min(bytes, kSpoiledBytes)); };
  if (workspace) {
    const CUresult error = emulator::launch(stream, {"cuBLAS's workspace", spoil, {workspace}});
    if (error) return error;
  }
  return emulator::launch(stream, std::move(work));
}

}  // namespace

CUresult emulator::multiply(void* handle, Work work) {
  const Blas& blas = *static_cast<Blas*>(handle);
  if (blas.device != bind_device()) return CUDA_ERROR_INVALID_HANDLE;
  return multiply_on(blas.stream, blas.workspace, blas.workspace_bytes, std::move(work));
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_torch_kernel(stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void*, void**) {
  return launch_torch_kernel(launch->stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  cudaDeviceProp card;
  cudaGetDeviceProperties(&card, 0);
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 10 * card.major;  // one that torch has
  attributes->maxThreadsPerBlock = card.maxThreadsPerBlock;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return *blocks = 1, cudaSuccess;
}

extern "C" {

// What nvcc makes of `kernel<<<...>>>(...)`.
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t bytes, cudaStream_t stream) {
  next_launch = {grid, block, bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* bytes,
                                       cudaStream_t* stream) {
  *grid = next_launch.grid, *block = next_launch.block;
  *bytes = next_launch.shared_bytes, *stream = next_launch.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return *kernel = function, cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch_torch_kernel(stream);
}

// `build.py` defines the rest of cuBLAS: each product as `mock_product`, and all else as a success.
int mock_product(Blas* handle) { return emulator::multiply(handle, {"a product in cuBLAS"}); }

int cublasCreate_v2(Blas** handle) {
  *handle = new Blas{bind_device()};
  return unsafe_in_capture("cublasCreate");
}

int cublasSetStream_v2(Blas* handle, cudaStream_t stream) {
  *handle = {handle->device, stream};  // which drops its workspace
  return 0;
}

int cublasSetWorkspace_v2(Blas* handle, void* workspace, size_t bytes) {
  handle->workspace = workspace, handle->workspace_bytes = bytes;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  return *found = 1, 0;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, void*, void* workspace, size_t bytes, cudaStream_t stream) {
  return multiply_on(stream, workspace, bytes, {"a product in cuBLASLt"});
}
}
