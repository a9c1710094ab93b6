// Enqueues a pass that a route has laid out in advance: see fastrnn/_kernels/cuda/routes.py. It
// allocates nothing and waits for nothing.
#pragma once

#include <variant>
#include <vector>

#include "cuda/driver.h"

namespace fastrnn::cuda {

// A matrix that begins `offset` bytes into an array. The array's address lies `field` bytes into
// the pass's arguments.
struct MatrixField {
  Index field, offset;
  MatrixLayout layout;
};

struct GemmLaunch {
  Compute compute;
  MatrixField c, a, b;
  Index rows, columns, depth;
};

struct Pass {
  Context context;
  std::vector<std::variant<KernelLaunch, GemmLaunch>> launches;

  // `arguments` is one of the structs of kernels/problem.h. `blas` is set to `stream`, and may be
  // null in a pass that makes no call of cuBLAS.
  void enqueue(Stream stream, Blas blas, const char* arguments) const;
};

}  // namespace fastrnn::cuda
