// Stands in for CUDA's driver and for cuBLAS on Windows. It runs nothing. It logs each launch, and
// refuses a call whose first or last arguments did not arrive. It links no C library, which Zig
// would take minutes to build.
#define API __declspec(dllexport)

enum { kInvalidValue = 1, kStream = 0x5EA, kBlas = 0xB1A5, kElf = 0x464C457F };

API char mock_log[1 << 12];
static char names[1 << 12];

// Adds a word and a space to a list of words, and returns where that word begins.
static char* append(char* list, const char* word) {
  while (*list) ++list;
  char* end = list;
  while (*word && *word != ' ') *end++ = *word++;
  end[0] = ' ', end[1] = 0;
  return list;
}

static int logged(const char* name, int valid) {
  append(mock_log, name);
  return valid ? 0 : kInvalidValue;
}

int DllMainCRTStartup() { return 1; }

API int cuInit() { return 0; }
API int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
API int cuDevicePrimaryCtxRetain(void** context) { return *context = mock_log, 0; }
API int cuCtxPushCurrent_v2(void* context) { return context == mock_log ? 0 : kInvalidValue; }
API int cuCtxPopCurrent_v2() { return 0; }
API int cuFuncSetAttribute() { return 0; }
API int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) { return *blocks = 1, 0; }
API int cuGetErrorName(int status, const char** name) { return *name = "INVALID_VALUE", 0; }

API int cuModuleLoadData(void** module, const int* cubin) {
  return *module = mock_log, *cubin == kElf ? 0 : kInvalidValue;
}

// A function's handle is its name.
API int cuModuleGetFunction(char** function, void* module, const char* name) {
  return *function = append(names, name), 0;
}

API int cuLaunchCooperativeKernel(const char* function, int x, int y, int z, int threads, int ty,
                                  int tz, int shared_bytes, long long stream, void** arguments) {
  return logged(function, x > 0 && threads % 32 == 0 && stream == kStream && arguments[0]);
}

API int cuLaunchKernel(const char* function, int x, int y, int z, int threads, int ty, int tz,
                       int shared_bytes, long long stream, void** arguments) {
  return cuLaunchCooperativeKernel(function, x, y, z, threads, ty, tz, shared_bytes, stream,
                                   arguments);
}

API int cublasGemmEx(long long handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                     void* a, int a_type, int lda, void* b, int b_type, int ldb, const float* beta,
                     void* c, int c_type, int ldc, int compute, int algorithm) {
  return logged("cublasGemmEx", handle == kBlas && *alpha == 1 && *beta == 0 && algorithm == -1);
}
