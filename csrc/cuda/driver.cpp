#include "cuda/driver.h"

#include <limits>
#include <stdexcept>
#include <string>

#include "cuda/library.h"

namespace fastrnn::cuda {
namespace {

std::string describe_driver_status(int status);
std::string describe_as_number(int status) { return "status " + std::to_string(status); }

// A function that returns 0 on success. Calling it is the only way to use it, and checks that.
template <std::string (*describe)(int), class... Arguments>
class Entry {
 public:
  explicit Entry(const char* name) : name_(name) {}

  void find(Library library) {
    function_ = reinterpret_cast<int (*)(Arguments...)>(library.find(name_));
  }

  void operator()(Arguments... arguments) const {
    if (!function_) throw std::runtime_error("CUDA's libraries have not been opened");
    if (const int status = function_(arguments...)) {
      throw std::runtime_error(name_ + (" failed with " + describe(status)));
    }
  }

 private:
  const char* name_;
  int (*function_)(Arguments...) = nullptr;
};

template <class... Arguments>
using Driver = Entry<describe_driver_status, Arguments...>;
using Count = unsigned;

Driver<unsigned> init{"cuInit"};
Driver<int*, int> get_device{"cuDeviceGet"};
Driver<Context*, int> retain_context{"cuDevicePrimaryCtxRetain"};
Driver<Context> push_context{"cuCtxPushCurrent_v2"};
Driver<Context*> pop_context{"cuCtxPopCurrent_v2"};
Driver<Module*, const void*> load{"cuModuleLoadData"};
Driver<Function*, Module, const char*> get_function{"cuModuleGetFunction"};
Driver<Function, int, int> set_attribute{"cuFuncSetAttribute"};
Driver<Function, Count, Count, Count, Count, Count, Count, Count, Stream, const void**, void**>
    launch_kernel{"cuLaunchKernel"};
Driver<Function, Count, Count, Count, Count, Count, Count, Count, Stream, const void**>
    launch_cooperative{"cuLaunchCooperativeKernel"};
Driver<int*, Function, int, std::size_t> get_occupancy{
    "cuOccupancyMaxActiveBlocksPerMultiprocessor"};
Entry<describe_as_number, int, const char**> get_error_name{"cuGetErrorName"};
Entry<describe_as_number, Blas, int, int, int, int, int, const float*, const void*, Dtype, int,
      const void*, Dtype, int, const float*, const void*, Dtype, int, Compute, int>
    gemm_ex{"cublasGemmEx"};

constexpr int kMaxDynamicSharedBytes = 8;  // a CUfunction_attribute
constexpr int kDefaultAlgorithm = -1;      // a cublasGemmAlgo_t

std::string describe_driver_status(int status) {
  const char* name = nullptr;
  get_error_name(status, &name);
  return name;
}

int narrow(Index size) {
  if (size <= std::numeric_limits<int>::max()) return size;
  throw std::runtime_error("expected a size below 2^31, found " + std::to_string(size));
}

}  // namespace

void open_libraries(const char* driver, const char* blas) {
  auto find = [](Library library, auto&... entries) { (entries.find(library), ...); };
  find(Library(driver), init, get_device, retain_context, push_context, pop_context, load,
       get_function, set_attribute, launch_kernel, launch_cooperative, get_occupancy,
       get_error_name);
  find(Library(blas), gemm_ex);
  init(0);
}

Context primary_context(int ordinal) {
  int device;
  Context context;
  get_device(&device, ordinal);
  retain_context(&context, device);
  return context;
}

void within(Context context, const std::function<void()>& work) {
  push_context(context);
  try {
    work();
  } catch (...) {
    pop_context(&context);
    throw;
  }
  pop_context(&context);
}

Module load_module(Context context, const void* cubin) {
  Module module;
  within(context, [&] { load(&module, cubin); });
  return module;
}

Function find_function(Context context, Module module, const char* name, int shared_bytes) {
  Function function;
  within(context, [&] {
    get_function(&function, module, name);
    // Or the limit is 48 KiB.
    if (shared_bytes) set_attribute(function, kMaxDynamicSharedBytes, shared_bytes);
  });
  return function;
}

int occupancy(Context context, Function function, int threads, int shared_bytes) {
  int blocks;
  within(context, [&] { get_occupancy(&blocks, function, threads, shared_bytes); });
  return blocks;
}

void launch(const KernelLaunch& k, Stream stream, const void* problem) {
  const void* arguments[] = {problem, &k.first, &k.last};  // the driver reads what the kernel takes
  const Count blocks = narrow(k.blocks), threads = k.threads;
  if (k.cooperative) {
    launch_cooperative(k.function, blocks, 1, 1, threads, 1, 1, k.shared_bytes, stream, arguments);
  } else {
    launch_kernel(k.function, blocks, 1, 1, threads, 1, 1, k.shared_bytes, stream, arguments,
                  nullptr);
  }
}

void gemm(Blas blas, Compute compute, Matrix c, Matrix a, Matrix b, Index rows, Index columns,
          Index depth) {
  // cuBLAS is column-major, so it is asked for the transpose: b' a'.
  const float one = 1, zero = 0;
  gemm_ex(blas, b.layout.transposed, a.layout.transposed, narrow(columns), narrow(rows),
          narrow(depth), &one, b.data, b.layout.dtype, narrow(b.layout.stride), a.data,
          a.layout.dtype, narrow(a.layout.stride), &zero, c.data, c.layout.dtype,
          narrow(c.layout.stride), compute, kDefaultAlgorithm);
}

}  // namespace fastrnn::cuda
