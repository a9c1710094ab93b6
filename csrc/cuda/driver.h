// The few calls of CUDA's driver and of cuBLAS that the launcher makes.
//
// Both are opened at run time, so building needs no toolkit. Every status is checked: a failure is
// a std::runtime_error that names the call.
#pragma once

#include <functional>

namespace fastrnn::cuda {

using Index = long long;
using Context = struct OpaqueContext*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using Stream = struct OpaqueStream*;
using Blas = struct OpaqueBlas*;

// `blas` is a library that links cuBLAS. Through torch's, we get the one that made torch's handles.
void open_libraries(const char* driver, const char* blas);

// The context that torch uses. It is retained for good.
Context primary_context(int device);

// Runs `work` in `context`, and leaves the thread's own as it was: autograd's may have none.
void within(Context context, const std::function<void()>& work);

Module load_module(Context context, const void* cubin);

// A kernel that may be launched with so much dynamic shared memory.
Function find_function(Context context, Module module, const char* name, int shared_bytes);

// How many blocks of a kernel one multiprocessor runs at once.
int occupancy(Context context, Function function, int threads, int shared_bytes);

// A kernel takes one struct, and may take `first` and `last`, which are a range of steps. The
// driver runs all blocks of a cooperative launch at once, or refuses it.
struct KernelLaunch {
  Function function;
  Index blocks;
  int threads, shared_bytes, first, last;
  bool cooperative;
};

void launch(const KernelLaunch& kernel, Stream stream, const void* problem);

// A cudaDataType and a cublasComputeType_t.
enum class Dtype : int {};
enum class Compute : int {};

// Row-major, or the transpose of that.
struct MatrixLayout {
  Dtype dtype;
  Index stride;
  bool transposed;
};

struct Matrix {
  const void* data;
  MatrixLayout layout;
};

// c[rows, columns] = a[rows, depth] b[depth, columns], on the handle's stream.
void gemm(Blas blas, Compute compute, Matrix c, Matrix a, Matrix b, Index rows, Index columns,
          Index depth);

}  // namespace fastrnn::cuda
