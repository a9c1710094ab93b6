// The few calls of CUDA's driver and of cuBLAS that the launcher makes.
//
// Both are opened at run time, so building needs no toolkit. Every status is checked: a failure is
// a std::runtime_error that names the call.
#pragma once

#include <functional>

#include "cuda/kernels/problem.h"

namespace fastrnn::cuda {

using Context = struct OpaqueContext*;
using Module = struct OpaqueModule*;
using Stream = struct OpaqueStream*;
using Blas = struct OpaqueBlas*;

// `blas` is a library that links cuBLAS. Through torch's, we get the one that made torch's handles.
void open_libraries(const char* driver, const char* blas);

// The context that torch uses. It is retained for good.
Context primary_context(int device);

// Runs `work` in `context`, and leaves the thread's own as it was: autograd's may have none.
void within(Context context, const std::function<void()>& work);

Module load_module(const void* cubin);

class Kernel {
 public:
  Kernel() = default;
  Kernel(Module module, const char* name, int threads, int shared_bytes);

  // Every kernel takes one of the structs of problem.h, and a step.
  void launch(Stream stream, Index blocks, const void* problem, int step) const;

 private:
  struct OpaqueFunction* function_ = nullptr;
  int threads_ = 0, shared_bytes_ = 0;
};

// As cuBLAS numbers them.
enum class Dtype { kFloat32 = 0, kFloat16 = 2, kBfloat16 = 14 };
enum class Compute { kDefault = 68, kTrueFloat32 = 69, kTf32 = 77 };  // all sum in float32

// A row-major matrix, or the transpose of one.
struct Matrix {
  const void* data;
  Dtype dtype;
  Index stride;
  bool transposed = false;

  Matrix t() const { return {data, dtype, stride, !transposed}; }
};

// c[rows, columns] = a[rows, depth] b[depth, columns], on the handle's stream.
void gemm(Blas blas, Compute compute, Matrix c, Matrix a, Matrix b, Index rows, Index columns,
          Index depth);

}  // namespace fastrnn::cuda
