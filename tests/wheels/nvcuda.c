// Stands in for CUDA's driver and for cuBLAS on Windows. It runs nothing. It logs each launch, and
// refuses a call whose first or last arguments did not arrive.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define API __declspec(dllexport)

enum { kInvalidValue = 1, kStream = 0x5EA, kBlas = 0xB1A5 };

API char mock_log[1 << 12];

static int logged(const char* name, int valid) {
  strcat(strcat(mock_log, name), " ");
  return valid ? 0 : kInvalidValue;
}

API int cuInit() { return 0; }
API int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
API int cuDevicePrimaryCtxRetain(void** context) { return *context = mock_log, 0; }
API int cuCtxPushCurrent_v2(void* context) { return context == mock_log ? 0 : kInvalidValue; }
API int cuCtxPopCurrent_v2() { return 0; }
API int cuFuncSetAttribute() { return 0; }
API int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) { return *blocks = 1, 0; }
API int cuGetErrorName(int status, const char** name) { return *name = "INVALID_VALUE", 0; }

API int cuModuleLoadData(void** module, const char* cubin) {
  return *module = mock_log, memcmp(cubin, "\177ELF", 4) ? kInvalidValue : 0;
}

// A function's handle is its name.
API int cuModuleGetFunction(char** function, void* module, const char* name) {
  return *function = strdup(name), 0;
}

API int cuLaunchCooperativeKernel(const char* function, int x, int y, int z, int threads, int ty,
                                  int tz, int shared_bytes, intptr_t stream, void** arguments) {
  return logged(function, x > 0 && threads % 32 == 0 && stream == kStream && arguments[0]);
}

API int cuLaunchKernel(const char* function, int x, int y, int z, int threads, int ty, int tz,
                       int shared_bytes, intptr_t stream, void** arguments) {
  return cuLaunchCooperativeKernel(function, x, y, z, threads, ty, tz, shared_bytes, stream,
                                   arguments);
}

API int cublasGemmEx(intptr_t handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                     void* a, int a_type, int lda, void* b, int b_type, int ldb, const float* beta,
                     void* c, int c_type, int ldc, int compute, int algorithm) {
  return logged("cublasGemmEx", handle == kBlas && *alpha == 1 && *beta == 0 && algorithm == -1);
}
