// A mock of CUDA's driver and of cuBLAS, on NVIDIA's own header. It refuses what a real one would.
//
// A "CUBIN" here is a shared library of the host's, which is an ELF file too.
#include "driver.h"

#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <string>
#include <vector>

#include "threads.h"

struct CUctx_st {
  bool retained;
};

struct CUfunc_st {
  const emulator::Kernel* kernel;
  std::string name;
  CUcontext context;
  int shared_limit = 0;  // a real one allows what static memory leaves of 48 KiB
};

extern "C" {
int mock_shared_limit = 99 << 10;  // the card's, for one block
int mock_devices = 1, mock_multiprocessors = 8;
int mock_occupancy = 1;  // of every kernel, in blocks on one multiprocessor
int mock_calls_until_failure = -1;
int mock_last_block_first = 0;
void *mock_stream, *mock_blas;                 // the only stream and cuBLAS handle that may be used
void (*mock_observer)(const char*) = nullptr;  // hears of each call, or the kernel that it launches
}

namespace {

bool initialised = false;
CUctx_st primaries[8];
thread_local std::vector<CUcontext> contexts;

CUresult admit(const char* name, bool needs_context) {
  if (mock_observer) mock_observer(name);
  if (mock_calls_until_failure >= 0 && mock_calls_until_failure-- == 0) return CUDA_ERROR_UNKNOWN;
  if (!initialised) return CUDA_ERROR_NOT_INITIALIZED;
  return needs_context && contexts.empty() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

#define ADMIT(...) \
  if (const CUresult refusal = admit(__VA_ARGS__)) return refusal

bool is_device(int ordinal) { return ordinal >= 0 && ordinal < mock_devices; }
bool is_context(CUcontext context) { return context >= primaries && context < std::end(primaries); }

CUresult launch_grid(CUfunction function, emulator::Grid grid, bool flat, CUstream stream,
                     void** arguments) {
  ADMIT(function->name.c_str(), true);
  if (function->context != contexts.back()) return CUDA_ERROR_INVALID_HANDLE;
  if (emulator::in_torch_kernel()) return emulator::launch(stream, {function->name});
  if (!flat || !grid.blocks || grid.blocks >> 31 || !grid.threads || grid.threads % 32 ||
      grid.threads != function->kernel->threads ||
      int(grid.shared_bytes) > function->shared_limit) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (grid.cooperative && int(grid.blocks) > mock_occupancy * mock_multiprocessors) {
    return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
  }
  // Copied, as a launch copies its arguments: a graph runs it after the caller has returned.
  std::vector<const void*> problem(function->kernel->problem_bytes / sizeof(void*));
  std::memcpy(problem.data(), arguments[0], function->kernel->problem_bytes);
  std::array steps{*static_cast<int*>(arguments[1]), *static_cast<int*>(arguments[2])};
  auto run = [=]() mutable {
    void* copies[] = {problem.data(), steps.data()};
    grid.last_block_first = mock_last_block_first;
    return run_grid(*function->kernel, copies, grid);
  };
  return emulator::launch(stream, {function->name, run, problem});
}

}  // namespace

[[gnu::weak]] CUresult emulator::launch(CUstream stream, Work work) {
  if (stream != mock_stream) return CUDA_ERROR_INVALID_HANDLE;
  return work.run() ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

[[gnu::weak]] CUresult emulator::multiply(void* handle, Work work) {
  return handle == mock_blas ? launch(CUstream(mock_stream), work) : CUDA_ERROR_INVALID_HANDLE;
}

[[gnu::weak]] bool emulator::in_torch_kernel() { return false; }

CUresult cuInit(unsigned flags) {
  initialised = flags == 0;
  return admit(__func__, false);
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAME(known) \
  if (error == known) return *name = #known, CUDA_SUCCESS
  NAME(CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
  NAME(CUDA_ERROR_INVALID_CONTEXT);
  NAME(CUDA_ERROR_INVALID_DEVICE);
  NAME(CUDA_ERROR_INVALID_HANDLE);
  NAME(CUDA_ERROR_INVALID_VALUE);
  NAME(CUDA_ERROR_LAUNCH_FAILED);
  NAME(CUDA_ERROR_NOT_FOUND);
  NAME(CUDA_ERROR_UNKNOWN);
  NAME(CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ADMIT(__func__, false);
  *device = ordinal;
  return is_device(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ADMIT(__func__, false);
  if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  *context = &primaries[device];
  primaries[device].retained = true;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  *flags = 0, *active = primaries[device].retained;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ADMIT(__func__, false);
  if (!is_context(context)) return CUDA_ERROR_INVALID_CONTEXT;
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  const CUresult status = admit(__func__, true);
  if (!contexts.empty()) *context = contexts.back(), contexts.pop_back();
  return status;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = contexts.empty() ? nullptr : contexts.back();
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (!contexts.empty()) contexts.pop_back();
  return context ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *device = contexts.back() - primaries;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ADMIT(__func__, true);
  if (emulator::in_torch_kernel()) return CUDA_SUCCESS;
  if (std::strncmp(static_cast<const char*>(image), ELFMAG, SELFMAG)) {
    return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;  // as a driver older than the compiler does
  }
  const auto* header = static_cast<const Elf64_Ehdr*>(image);
  const ssize_t bytes = header->e_shoff + header->e_shnum * header->e_shentsize;
  const int file = memfd_create("kernels", MFD_CLOEXEC);  // stays open, so its path stays unique
  if (write(file, image, bytes) != bytes) return CUDA_ERROR_UNKNOWN;
  const std::string path = "/proc/self/fd/" + std::to_string(file);
  *module = static_cast<CUmodule>(dlopen(path.c_str(), RTLD_NOW));
  return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ADMIT(__func__, true);
  *function = new CUfunc_st{nullptr, name, contexts.back()};
  if (emulator::in_torch_kernel()) return CUDA_SUCCESS;
  const void* kernel = dlsym(module, (std::string("emulated_") + name).c_str());
  (*function)->kernel = static_cast<const emulator::Kernel*>(kernel);
  return kernel ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  ADMIT(__func__, true);
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > mock_shared_limit) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  function->shared_limit = value;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  ADMIT(__func__, true);
  return *blocks = mock_occupancy, CUDA_SUCCESS;
}

// Only grids and blocks of one dimension are emulated.
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  const bool flat = grid_y * grid_z * block_y * block_z == 1 && !extra;
  return launch_grid(function, {blocks, threads, shared_bytes, false}, flat, stream, arguments);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned blocks, unsigned grid_y,
                                   unsigned grid_z, unsigned threads, unsigned block_y,
                                   unsigned block_z, unsigned shared_bytes, CUstream stream,
                                   void** arguments) {
  const bool flat = grid_y * grid_z * block_y * block_z == 1;
  return launch_grid(function, {blocks, threads, shared_bytes, true}, flat, stream, arguments);
}

// cuBLAS is mocked in Python, by `mock_gemm`.
extern "C" {
using Gemm = int(int, int, int, int, int, const float*, const void*, int, int, const void*, int,
                 int, const float*, void*, int, int, int, int);
Gemm* mock_gemm = nullptr;

int cublasGemmEx(void* handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                 const void* a, int a_type, int lda, const void* b, int b_type, int ldb,
                 const float* beta, void* c, int c_type, int ldc, int compute, int algorithm) {
  if (emulator::in_torch_kernel()) return emulator::multiply(handle, {__func__});
  ADMIT(__func__, true);
  auto run = [=, alpha = *alpha, beta = *beta] {
    return !mock_gemm(op_a, op_b, m, n, k, &alpha, a, a_type, lda, b, b_type, ldb, &beta, c, c_type,
                      ldc, compute, algorithm);
  };
  return emulator::multiply(handle, {__func__, run, {a, b, c}});
}
}
